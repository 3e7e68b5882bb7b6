"""What the integer and predicate instructions of sm_90 compute, for many threads at once.

NVIDIA does not document them, so the tests hold them to NumPy, through kernels that NVRTC compiles. A value is an
int64 array of unsigned 32-bit words, or of 0 and 1 for a predicate. Each function takes an instruction's modifiers and
sources, and returns its results in order. The caller cuts each to 32 bits, and drops those that are not wanted.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Words = Any
Modifiers = tuple[str, ...]

WORD = 0xFFFFFFFF
_COMPARISONS = {name.upper(): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_CONNECTIVES = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


def signed(x: Words) -> Words:
    return ((x & WORD) ^ 0x80000000) - 0x80000000


def _typed(modifiers: Modifiers, x: Words) -> Words:
    return x & WORD if "U32" in modifiers else signed(x)


def _as_float(x: Words) -> Any:
    return np.asarray(x).astype(np.uint32).view(np.float32)


def _float_bits(x: Any) -> Words:
    return np.asarray(x).astype(np.float32).view(np.uint32).astype(np.int64)


def _iadd3(modifiers: Modifiers, *terms: Words) -> Sequence[Words]:
    total = sum(terms)
    return total, total >> 32 >= 1, total >> 32 >= 2


def _imad(modifiers: Modifiers, a: Words, b: Words, c: Words, carry: Words = 0) -> Sequence[Words]:
    """With WIDE or HI, `c` has 64 bits."""
    product = _typed(modifiers, a) * _typed(modifiers, b)
    total = product + c + carry
    overflow = np.asarray(total).astype(np.uint64) < np.asarray(product).astype(np.uint64)
    return (total >> 32, overflow) if "HI" in modifiers else (total, total >> 32, overflow)


def _lea(modifiers: Modifiers, a: Words, b: Words, *rest: Words) -> Sequence[Words]:
    """(a << shift) + b. With HI, the upper word of a shifted pair takes the place of `a << shift`."""
    if "HI" not in modifiers:
        shifted = a << rest[0]
    elif "SX32" in modifiers:
        shifted = signed(a) << rest[0] >> 32
    else:
        shifted = (rest[0] << 32 | a & WORD) << rest[1] >> 32
    total = (shifted & WORD) + b + (rest[-1] if "X" in modifiers else 0)
    return total, total >> 32 >= 1


def _shf(modifiers: Modifiers, low: Words, count: Words, high: Words) -> Sequence[Words]:
    """A funnel shift of the pair, of which it gives the lower word, or with HI the upper."""
    bits = 64 if "U64" in modifiers or "S64" in modifiers else 32
    count = count % bits if "W" in modifiers else np.minimum(count, bits)
    pair = high << 32 | low
    if "L" in modifiers:
        shifted = pair << count
    elif "S32" in modifiers or "S64" in modifiers:
        shifted = pair >> count
    else:
        shifted = (np.asarray(pair).astype(np.uint64) >> np.asarray(count).astype(np.uint64)).astype(np.int64)
    return (shifted >> 32 if "HI" in modifiers else shifted,)


def _truth_table(a: Words, b: Words, c: Words, table: Words) -> Words:
    rows = (row for row in range(8) if table >> row & 1)
    terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
    return functools.reduce(operator.or_, terms, np.int64(0))


def _lop3(modifiers: Modifiers, a: Words, b: Words, c: Words, table: Words, predicate: Words) -> Sequence[Words]:
    """The first result is whether any bit is set. Most instructions have only the second."""
    bits = _truth_table(a, b, c, table) & WORD
    return (bits != 0) | predicate, bits


def _plop3(modifiers: Modifiers, a: Words, b: Words, c: Words, *tables: Words) -> Sequence[Words]:
    return [_truth_table(a, b, c, table) & 1 for table in tables]


def _isetp(modifiers: Modifiers, a: Words, b: Words, predicate: Words, lower: Words = None) -> Sequence[Words]:
    """With EX it compares the upper words of two pairs, and `lower` is the outcome for their lower words."""
    holds = _COMPARISONS[modifiers[0]](_typed(modifiers, a), _typed(modifiers, b)).astype(np.int64)
    if lower is not None:
        holds = np.where(a == b, lower, holds)
    connective = next(_CONNECTIVES[each] for each in modifiers if each in _CONNECTIVES)
    return connective(holds, predicate), connective(1 - holds, predicate)


def _min_or_max(modifiers: Modifiers, *sources: Words) -> Sequence[Words]:
    values = [_typed(modifiers, each) for each in sources[:-1]]
    result = np.where(sources[-1], functools.reduce(np.minimum, values), functools.reduce(np.maximum, values))
    return (np.maximum(result, 0) if "RELU" in modifiers else result,)


def _prmt(modifiers: Modifiers, low: Words, selector: Words, high: Words) -> Sequence[Words]:
    """Each nibble of the selector names a byte of the pair, or with its top bit set, that byte's sign."""
    result = 0
    for place in range(4):
        nibble = selector >> 4 * place
        byte = (high << 32 | low) >> 8 * (nibble & 7) & 255
        result = result | np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return (result,)


def _sgxt(modifiers: Modifiers, a: Words, bits: Words) -> Sequence[Words]:
    kept = a & (1 << bits) - 1
    return (kept if "U32" in modifiers else (kept ^ 1 << bits - 1) - (1 << bits - 1),)


def _flo(modifiers: Modifiers, a: Words) -> Sequence[Words]:
    highest = np.frexp(a)[1].astype(np.int64) - 1
    return (np.where(highest < 0, -1, 31 - highest) if "SH" in modifiers else highest,)


def _f2i(modifiers: Modifiers, a: Words) -> Sequence[Words]:
    roundings = {"TRUNC": np.trunc, "FLOOR": np.floor, "CEIL": np.ceil}
    rounding = next((roundings[each] for each in modifiers if each in roundings), np.rint)
    limits = (0, WORD) if "U32" in modifiers else (-(2**31), 2**31 - 1)
    return (np.clip(np.nan_to_num(rounding(_as_float(a).astype(np.float64))), *limits).astype(np.int64),)


def _i2f(modifiers: Modifiers, a: Words) -> Sequence[Words]:
    return (_float_bits(a & 0xFFFF if "U16" in modifiers else _typed(modifiers, a)),)


OPERATIONS: dict[str, Callable[..., Sequence[Words]]] = {
    **dict.fromkeys(("MOV", "R2UR", "S2R", "S2UR"), lambda modifiers, a, *lanes: (a,)),
    **dict.fromkeys(("IADD3", "VIADD"), _iadd3),
    **dict.fromkeys(("IMNMX", "VIMNMX", "VIMNMX3"), _min_or_max),
    "VIADDMNMX": lambda modifiers, a, b, *rest: _min_or_max(modifiers, a + b, *rest),
    "CS2R": lambda modifiers, a: (a, a),
    "IMAD": _imad,
    "IABS": lambda modifiers, a: (abs(signed(a)),),
    "LEA": _lea,
    "SHF": _shf,
    "LOP3": _lop3,
    "PLOP3": _plop3,
    "ISETP": _isetp,
    "SEL": lambda modifiers, a, b, predicate: (np.where(predicate, a, b),),
    "PRMT": _prmt,
    "SGXT": _sgxt,
    "FLO": _flo,
    "POPC": lambda modifiers, a: (sum(a >> bit & 1 for bit in range(32)),),
    "BREV": lambda modifiers, a: (sum((a >> bit & 1) << 31 - bit for bit in range(32)),),
    "BMSK": lambda modifiers, first, count: ((1 << count) - 1 << first,),
    # An integer is divided by a number that is known only at run time through a float's reciprocal.
    "I2F.RP": _i2f,
    "MUFU.RCP": lambda modifiers, a: (_float_bits(1 / _as_float(a)),),
    "F2I": _f2i,
}
