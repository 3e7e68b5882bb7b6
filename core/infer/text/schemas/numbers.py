"""The terminals of JSON numbers. A range is exact at any size, since it is written over the digits."""

from __future__ import annotations

import json
import math
import sys
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from infer.text.schemas.shapes import Shape
from infer.text.schemas.terminals import Terminals, json_literal, literal

_INTEGER = "(0|[1-9][0-9]*)"
_FRACTION = r"(\.[0-9]+)?"
_EXPONENT = "([eE][+-]?[0-9]{1,2})?"
"""With a third digit, a number could be infinite to whoever reads it."""
_MOST_FRACTIONS = 1000
_LARGEST_MULTIPLE = 10**15


@dataclass(frozen=True)
class Range:
    """The numbers of a shape. Both bounds are inclusive, and may be infinite."""

    low: Decimal
    high: Decimal
    step: Fraction | None
    """What they are all multiples of."""

    @classmethod
    def of(cls, shape: Shape) -> Range:
        steps = [Fraction(str(step)) for step in shape.values("multipleOf")]
        if shape.is_integer:
            steps.append(Fraction(1))
        step = None
        if steps:
            step = Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))
        low = _inclusive_bound(shape, "minimum", "exclusiveMinimum", 1, step)
        high = _inclusive_bound(shape, "maximum", "exclusiveMaximum", -1, step)
        return cls(low, high.copy_negate(), step)

    def __contains__(self, number: float) -> bool:
        is_multiple = self.step is None or Fraction(str(number)) % self.step == 0
        return is_multiple and self.low <= Decimal(str(number)) <= self.high

    @property
    def count(self) -> float:
        if self.low > self.high:
            return 0
        if self.low == self.high:
            return 1
        if self.step is None or self.low.is_infinite() or self.high.is_infinite():
            return math.inf
        return min(int((Fraction(self.high) - Fraction(self.low)) / self.step) + 1, sys.maxsize)


def number_symbol(shape: Shape, terminals: Terminals) -> str | None:
    """A terminal, or for most multiples llguidance's own `%json`, which alone can divide. None if no number fits."""
    numbers = Range.of(shape)
    if shape.choices is not None:
        return terminals.any_of(json_literal(choice) for choice in shape.choices if choice in numbers)
    if not numbers.count:
        return None
    fraction = _fractions(numbers.step)
    if fraction is None:
        return _multiples(numbers)
    zero = Decimal(0)
    signed: list[str | None] = []
    if numbers.high >= 0:
        signed.append(_magnitudes(max(numbers.low, zero), numbers.high, fraction, terminals))
    if numbers.low < 0:
        magnitudes = _magnitudes(max(numbers.high.copy_negate(), zero), numbers.low.copy_negate(), fraction, terminals)
        signed.append(terminals.joined(literal("-"), magnitudes))
    return terminals.any_of(signed)


def _inclusive_bound(shape: Shape, keyword: str, exclusive: str, sign: int, step: Fraction | None) -> Decimal:
    """The least value of `sign * number`."""
    bounds = [Decimal("-Infinity")]
    for part in shape.parts:
        # Draft 4 and OpenAPI 3.0 have a flag where later drafts have a number.
        stated = [(part.get(keyword), part.get(exclusive) is True), (part.get(exclusive), True)]
        for value, is_exclusive in stated:
            if value is None or isinstance(value, bool):
                continue
            if step:
                quotient = Fraction(str(sign * value)) / step
                least = step * (math.floor(quotient) + 1 if is_exclusive else math.ceil(quotient))
                bounds.append(Decimal(int(least) if least.denominator == 1 else str(float(least))))
            else:
                # Readers round to a double, so digits just past an exclusive bound would come back as the bound.
                bounds.append(Decimal(str(math.nextafter(sign * value, math.inf) if is_exclusive else sign * value)))
    return max(bounds)


def _fractions(step: Fraction | None) -> str | None:
    """A regular expression for what may follow the integer part of a multiple. None if that depends on that part."""
    if step is None:
        return _FRACTION
    if step == 1:
        return ""
    if step.numerator == 1 and str(step.denominator).rstrip("0") == "1":
        return rf"(\.[0-9]{{1,{len(str(step.denominator)) - 1}}})?"
    if step.numerator == 1 and step.denominator <= _MOST_FRACTIONS:
        decimals = (_digits(Decimal(count) / step.denominator)[1] or "0" for count in range(step.denominator))
        return rf"(\.({'|'.join(decimals)})0?)?"
    return None


def _magnitudes(low: Decimal, high: Decimal, fraction: str, terminals: Terminals) -> str:
    """The numbers from `low` to `high`, without their sign."""
    if not low and high.is_infinite() and fraction == _FRACTION:
        return terminals.define(f"/{_INTEGER}{_FRACTION}{_EXPONENT}/")
    conditions = [f"/{_INTEGER}{fraction}/"]
    if low:
        conditions.append(f"/{_at_least(low)}/")
    if high.is_finite():
        integer, decimals = _digits(high)
        exactly = rf"{integer}\.{decimals}0*" if decimals else rf"{integer}(\.0+)?"
        conditions.append(f"(~/{_at_least(high)}/ | /{exactly}/)")
    return terminals.define(" & ".join(conditions))


def _at_least(bound: Decimal) -> str:
    """A regular expression that, of the well-formed numbers with no sign, matches those from the bound up."""
    integer, fraction = _digits(bound)
    options = [f"[0-9]{{{len(integer) + 1},}}{_FRACTION}"]
    stem = integer if fraction else integer.rstrip("0")
    options += [f"{start}[0-9]{{{len(integer) - size}}}{_FRACTION}" for start, size in _greater_starts(stem)]
    if not fraction:
        return "|".join([*options, f"{stem}[0-9]{{{len(integer) - len(stem)}}}{_FRACTION}"])
    significant = fraction.lstrip("0")
    zeros = len(fraction) - len(significant)
    starts = [f"0{{{zeros}}}{start}" for start in (significant, *(start for start, _ in _greater_starts(significant)))]
    if zeros:
        starts.append(f"0{{0,{zeros - 1}}}[1-9]")
    return "|".join([*options, rf"{integer}\.({'|'.join(starts)})[0-9]*"])


def _greater_starts(digits: str) -> list[tuple[str, int]]:
    """The expressions for runs of digits that first differ from these by a greater one, each with its length."""
    return [(f"{digits[:at]}[{int(digit) + 1}-9]", at + 1) for at, digit in enumerate(digits) if digit != "9"]


def _digits(number: Decimal) -> tuple[str, str]:
    integer, _, fraction = format(number.copy_abs(), "f").partition(".")
    return integer, fraction.rstrip("0")


def _multiples(numbers: Range) -> str:
    assert numbers.step
    schema: dict[str, object] = {
        "type": "integer" if numbers.step.denominator == 1 else "number",
        "multipleOf": float(numbers.step),
        "x-guidance": {"whitespace_flexible": False},
    }
    if numbers.low.is_finite():
        schema["minimum"] = max(float(numbers.low), -_LARGEST_MULTIPLE)
    if numbers.high.is_finite():
        schema["maximum"] = min(float(numbers.high), _LARGEST_MULTIPLE)
    return f"%json {json.dumps(schema)}"
