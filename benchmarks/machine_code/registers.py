"""The registers of many threads, each of which holds a known integer or an unknown value."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from benchmarks.machine_code.alu import WORD, Words
from benchmarks.machine_code.sass import consecutive

Mask = NDArray[np.bool_]

UNKNOWN = np.int64(-1)
"""What weights, activations and all that is computed from them read as. A known word is never negative."""

_FIXED = {name: np.int64(name[-1] == "T") for name in ("RZ", "URZ", "SRZ", "PT", "UPT")}
_CONSTANT = re.compile(r"c\[(\w+)\]\[(.*)\]")


class Registers:
    """Registers, predicates and the constant bank, by their names in a listing.

    A value has an entry for each thread, or is one number for all. A uniform register is kept for each thread too.
    """

    def __init__(self, special: Mapping[str, Words], constants: Mapping[int, int]) -> None:
        """`special` has registers such as SR_TID.X, and `constants` the words of bank 0 by their byte offsets."""
        self._values: dict[str, Words] = {**special, **_FIXED}
        self._constants = constants

    def read(self, operand: str) -> Words:
        """A source operand. A negated word is 2³² minus the word, which makes the carry of a subtraction right."""
        value = self._values.get(operand)
        if value is not None:
            return value
        immediate = _immediate(operand)
        if immediate is not None:
            return immediate
        if operand[0] in "-~!":
            value = self.read(operand[1:])
            minuend = {"-": WORD + 1, "~": WORD, "!": 1}[operand[0]]
            return UNKNOWN if value is UNKNOWN else np.where(value < 0, UNKNOWN, minuend - value)
        return self.constant(operand) if operand.startswith("c[") else UNKNOWN

    def read_pair(self, operand: str) -> tuple[Words, Words]:
        """The lower and the upper word of a 64-bit operand."""
        if operand.startswith("c["):
            return self.constant(operand), self.constant(operand, 1)
        if _immediate(operand) is not None:
            return self.read(operand), np.int64(WORD if operand.startswith("-") else 0)
        lower, upper = map(self.read, consecutive(operand, 2))
        return lower, upper

    def constant(self, operand: str, word: int = 0) -> Words:
        """A word of an operand such as c[0x0][0x210]. Other banks hold tables, which only data is looked up in."""
        parts = _CONSTANT.fullmatch(operand)
        assert parts
        offset = _immediate(parts[2])
        if int(parts[1], 0) or offset is None or offset + 4 * word not in self._constants:
            return UNKNOWN
        return np.int64(self._constants[int(offset) + 4 * word])

    def address(self, operand: str) -> Words:
        """The sum in the last brackets of an operand such as desc[UR8][R2.64+0x10], or UNKNOWN."""
        total = np.int64(0)
        unknown: Words = False
        terms = operand[operand.rindex("[") + 1 : -1].split("+")
        is_wide = operand.startswith("desc") or ".64" in operand or ".U32" in operand
        for term in terms:
            register, _, suffix = term.partition(".")
            if "0x" in term:
                total = total + int(term, 0)
                continue
            words = self.read_pair(register) if is_wide and suffix != "U32" else (self.read(register),)
            for place, word in enumerate(words):
                if word is UNKNOWN:
                    return UNKNOWN
                unknown = unknown | (word < 0)
                total = total + (word << 32 * place) * (int(suffix[1:]) if suffix.startswith("X") else 1)
        return np.where(unknown, UNKNOWN, total if is_wide else total & WORD)

    def write(self, name: str, value: Words, mask: Mask | None) -> None:
        """Set a register in the threads of the mask, or with None in all."""
        if name in _FIXED:
            return
        old = self._values.get(name, UNKNOWN)
        if mask is not None and value is not old:
            value = np.where(mask, value, old)
            value = UNKNOWN if value.max() < 0 else value
        self._values[name] = value


@functools.cache
def _immediate(operand: str) -> np.int64 | None:
    return np.int64(int(operand, 16) & WORD) if re.fullmatch(r"-?0x[0-9a-f]+", operand) else None
