"""A BPE vocabulary as flat arrays, which can be searched where they lie in a mapped file."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from infer.text.definition import Definition, stages_of
from infer.text.library import BYTE_OF

ADDED_FLAGS = ("special", "single_word", "lstrip", "rstrip", "normalized")
"""An added token's settings, in the order of their bits in `TokenTables.flags`."""
ADDED = 1 << 5
IN_MODEL = 1 << 6

_KEY_BYTES = 24
"""A token is looked up by a hash of at most so many of its first bytes."""
_MOST_ALWAYS = 2048
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class TokenTables(NamedTuple):
    """The tokens and merges of a BPE model, with an index that finds the tokens which occur in a text."""

    text: NDArray[np.uint8]
    """The tokens' names in UTF-8, end to end in the order of their ids."""
    starts: NDArray[np.int32]
    """Where each name starts, and where the last ends."""
    flags: NDArray[np.uint8]
    keys: NDArray[np.uint64]
    """The tokens' hashes, sorted."""
    ids_by_key: NDArray[np.int32]
    merged: NDArray[np.int32]
    """The token that each merge makes, by rank."""
    pairs: NDArray[np.int32]
    """The two tokens that each merge joins: [2 * merges]."""
    always: NDArray[np.int32]
    """The tokens that a text may need although it does not hold their names."""

    @classmethod
    def of(cls, definition: Definition) -> TokenTables | None:
        """The tables of a plain BPE model. Anything else, or anything malformed, is left to the library."""
        try:
            return cls._of(definition) if _is_plain_bpe(definition) else None
        except (AttributeError, KeyError, TypeError, ValueError):
            return None

    @classmethod
    def _of(cls, definition: Definition) -> TokenTables:
        model = definition["model"]
        vocab: dict[str, int] = model["vocab"]
        added = {token["content"]: token["id"] for token in definition["added_tokens"]}
        names = [""] * (max(*vocab.values(), *added.values(), 0) + 1)
        for name, id in (*vocab.items(), *added.items()):
            names[id] = name
        flags = np.zeros(len(names), np.uint8)
        flags[list(vocab.values())] = IN_MODEL
        for token in definition["added_tokens"]:
            flags[token["id"]] |= ADDED | sum(token[flag] << bit for bit, flag in enumerate(ADDED_FLAGS))

        encoded = list(map(str.encode, names))
        text = np.frombuffer(b"".join(encoded), np.uint8)
        starts = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
        keys = _keys_of(text, starts)
        used = np.flatnonzero(flags).astype(np.int32)
        ids_by_key = used[np.argsort(keys[used])]

        parts = _parts_of(model["merges"])
        merged = np.fromiter(map(vocab.__getitem__, map(operator.add, parts[::2], parts[1::2])), np.int32)
        pairs = np.fromiter(map(vocab.__getitem__, parts), np.int32)

        # Bytes and the unknown token stand in for characters, and could be merged like any others.
        unknown = model.get("unk_token") or "<0x"
        always = [id for name, id in vocab.items() if "<0x" in name or unknown in name or name in BYTE_OF]
        always += [token["id"] for token in definition["added_tokens"] if token["normalized"]]
        if len(always) > _MOST_ALWAYS:
            raise ValueError("every excerpt would be large")
        return cls(text, starts, flags, keys[ids_by_key], ids_by_key, merged, pairs, np.array(always, np.int32))

    def names(self, ids: Sequence[int] | NDArray[np.intp]) -> list[str]:
        text = self.text.data
        starts = self.starts[ids].tolist()
        ends = self.starts[1:][ids].tolist()
        return [str(text[start:end], "utf-8") for start, end in zip(starts, ends, strict=True)]

    def found_in(self, data: bytes) -> NDArray[np.bool_]:
        """For each id, whether its name may occur in the bytes. None that does is missed."""
        terms = np.frombuffer(data, np.uint8).astype(np.uint64) + 1
        hashes = [terms]
        for length in range(2, min(_KEY_BYTES, len(data)) + 1):
            hashes.append(hashes[-1][:-1] * _MULTIPLIER + terms[length - 1 :])
        wanted = np.sort(np.concatenate(hashes))  # In order, they are found several times as fast.
        first = np.searchsorted(self.keys, wanted).clip(max=len(self.keys) - 1)
        found = np.zeros(len(self.flags), np.bool_)
        first = first[self.keys[first] == wanted]
        found[self.ids_by_key[first]] = True
        # Long tokens may share a key.
        ends = np.searchsorted(self.keys, self.keys[first], side="right")
        is_shared = ends > first + 1
        for start, end in set(zip(first[is_shared].tolist(), ends[is_shared].tolist(), strict=True)):
            found[self.ids_by_key[start:end]] = True
        return found

    def merges_among(self, chosen: NDArray[np.bool_]) -> NDArray[np.int32]:
        """The merges of chosen tokens into chosen tokens, by rank: [merges, 2]."""
        pairs = self.pairs.reshape(-1, 2)[np.flatnonzero(chosen.take(self.merged))]
        kept: NDArray[np.int32] = pairs[chosen[pairs].all(axis=1)]
        return kept


def _parts_of(merges: list[Any]) -> list[str]:
    """The two tokens of each merge, in one list. Merges are all pairs, or all texts with a space between the two."""
    kinds = set(map(type, merges))
    if kinds == {str} and set(map(str.count, merges, repeat(" "))) == {1}:
        return " ".join(merges).split(" ")
    if kinds <= {list, tuple} and set(map(len, merges)) <= {2}:
        return list(chain.from_iterable(merges))
    raise ValueError("a merge is not of two tokens")


def _keys_of(text: NDArray[np.uint8], starts: NDArray[np.int32]) -> NDArray[np.uint64]:
    lengths = np.diff(starts)
    keys = np.zeros(len(lengths), np.uint64)
    for at in range(_KEY_BYTES):
        longer = np.flatnonzero(lengths > at)
        keys[longer] = keys[longer] * _MULTIPLIER + text[starts[longer] + at] + 1
    return keys


def _is_plain_bpe(definition: Definition) -> bool:
    """Whether each token of a text is a piece of what the model is given, and has the id that the definition states."""
    model = definition["model"]
    vocab = model["vocab"]
    changes_pieces = any(map(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix")))
    if model["type"] != "BPE" or changes_pieces or not isinstance(model["merges"], list):
        return False
    if not vocab or "" in vocab or len(set(vocab.values())) < len(vocab):
        return False
    templates = (stage["single"] for stage in stages_of(definition, "post_processor") if "single" in stage)
    if any(json.dumps(template).count('"Sequence"') != 1 for template in templates):
        return False
    return _keeps_its_ids(definition["added_tokens"], vocab)


def _keeps_its_ids(added: Iterable[Definition], vocab: dict[str, int]) -> bool:
    """The library numbers the added tokens by itself: as in the model if they are there, and otherwise after it."""
    after = len(vocab)
    is_dense = max(vocab.values()) < after
    seen = {""}
    for token in added:
        name = token["content"]
        if token.keys() != {"id", "content", *ADDED_FLAGS} or any(type(token[f]) is not bool for f in ADDED_FLAGS):
            return False
        if name in seen or token["id"] != vocab.get(name, after if is_dense else None):
            return False
        seen.add(name)
        after += name not in vocab
    return True
