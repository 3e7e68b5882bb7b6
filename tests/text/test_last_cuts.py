"""The last merge of each SentencePiece piece, found for many pieces at once."""

from hypothesis import given
from hypothesis import strategies as st

from infer.text.last_cuts import LONGEST, last_cuts


def last_cut(piece, ranks):
    """Join the neighbours that make the best piece, the leftmost first, until two parts are left."""
    parts = list(piece)
    while len(parts) > 2:
        options = [
            (ranks[parts[i] + parts[i + 1]], i) for i in range(len(parts) - 1) if parts[i] + parts[i + 1] in ranks
        ]
        if not options:
            return 0
        _, i = min(options)
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return len(parts[0]) if len(parts) == 2 else 0


@given(st.lists(st.text("a\0😀", min_size=1, max_size=5), unique=True, max_size=80))
def test_the_cuts_are_those_of_merging_each_piece_alone(pieces):
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    assert last_cuts(pieces) == [last_cut(piece, ranks) for piece in pieces]


def test_a_run_of_spaces_grows_from_the_left_up_to_the_longest_piece():
    pieces = [" " * length for length in range(LONGEST + 1, 0, -1)]
    assert last_cuts(pieces) == [0, *range(LONGEST - 1, -1, -1)]
