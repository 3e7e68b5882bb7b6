import itertools

from hypothesis import given
from hypothesis import strategies as st

from infer.text import merges

texts = st.text("ab", max_size=20)
pieces = st.lists(st.text("ab", min_size=2, max_size=5), unique=True, max_size=30)


def merged(text, ranks):
    """BPE as it is defined: join the neighbours of lowest rank, the leftmost of equals, until none has a rank."""
    parts = list(text)
    while ranked := [(ranks[pair], at) for at, pair in enumerate(itertools.pairwise(parts)) if pair in ranks]:
        _, at = min(ranked)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts


def in_order(pairs):
    return {tuple(pair): rank for rank, pair in enumerate(pairs)}


def cuts(piece):
    return [(piece[:at], piece[at:]) for at in range(1, len(piece))]


@given(pieces.flatmap(lambda pieces: st.permutations([pair for piece in pieces for pair in cuts(piece)])), texts)
def test_pruning_changes_no_encoding(pairs, text):
    kept = merges.pruned(pairs, vocab_size=0)
    assert merged(text, in_order(kept)) == merged(text, in_order(pairs))
    assert len({left + right for left, right in kept}) == len(kept)


@given(pieces, texts)
def test_merges_from_scores_encode_as_the_scores_do(pieces, text):
    scores = {piece: -rank for rank, piece in enumerate([*pieces, "a", "b"])}
    by_score = {pair: -scores[piece] for piece in pieces for pair in cuts(piece)}
    assert merged(text, in_order(merges.from_scores(scores))) == merged(text, by_score)
