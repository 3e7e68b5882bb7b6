"""Writes the rules of JSON schemas, in llguidance's Lark."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations

from llguidance import LLTokenizer

from infer.text.schemas.algebra import Algebra
from infer.text.schemas.document import Node
from infer.text.schemas.limits import Budget, SchemaError
from infer.text.schemas.numbers import Range, number_symbol
from infer.text.schemas.rules import COMMA, Alternative, Members, Rules, separated
from infer.text.schemas.shapes import Shape, Term
from infer.text.schemas.strings import Strings
from infer.text.schemas.terminals import Terminals, json_literal

DISTINCT = "distinct"
"""A rule that the caller defines. It follows the opening and each item of a set, and likewise an object's keys."""

_COLON = '": "'
_STEPS_FOR_MULTIPLES = 2_000
"""Each becomes a grammar of its own inside llguidance."""
_MAX_OVERLAPPING = 4
"""With more patterns than this in `patternProperties`, a name that is not listed may match only one."""


@dataclass(frozen=True)
class JsonRules:
    """The grammar rules that some JSON schemas compile to."""

    rules: dict[str, str]
    """By name, with one for each schema. There is one layout, which leaves a model no white space to get lost in."""
    has_sets: bool
    """Whether the rules use `DISTINCT`."""
    longest_run: int
    """Roughly, the most text in a row that the rules can leave no choice in."""


def compile_schemas(schemas: Mapping[str, Node], byte_tokenizer: LLTokenizer) -> JsonRules:
    """Each schema is a document of its own, so its references hold."""
    budget = Budget()
    rules = Rules()
    terminals = Terminals(byte_tokenizer, budget)
    strings = Strings(terminals, budget)
    try:
        roots = {name: _Writer(each, rules, terminals, strings, budget).root() for name, each in schemas.items()}
    except RecursionError:
        raise SchemaError("its references or patterns are nested too deep") from None
    rules.prune()
    if any(map(rules.is_empty, roots.values())):
        raise SchemaError("Unsatisfiable schema: no value that can be written meets all its keywords")
    reached = rules.reached_from(roots.values())
    symbols = dict.fromkeys(symbol for each in reached.values() for alternative in each for symbol in alternative)
    bodies = {name: " | ".join(map(" ".join, alternatives)) for name, alternatives in reached.items()}
    return JsonRules(
        roots | bodies | terminals.definitions(symbols), DISTINCT in symbols, rules.longest_run(terminals.length)
    )


class _Writer:
    """Adds the rules of one document."""

    def __init__(self, root: Node, rules: Rules, terminals: Terminals, strings: Strings, budget: Budget) -> None:
        self._root = root
        self._rules = rules
        self._terminals = terminals
        self._strings = strings
        self._budget = budget
        self._algebra = Algebra(root, strings, budget)
        self._values: dict[tuple[object, ...], str] = {}
        self._containers: dict[tuple[object, ...], str] = {}
        self._unwritten: list[tuple[str, Shape]] = []

    def root(self) -> str:
        name = self._value((self._root,))
        while self._unwritten:
            rule, shape = self._unwritten.pop()
            self._rules.extend(rule, self._array(shape) if shape.kind == "array" else self._object(shape))
        return name

    def _value(self, term: Term) -> str:
        shapes = self._algebra.shapes(term)
        self._budget.spend(len(term) + sum(1 + len(each.parts) + len(each.choices or ()) // 8 for each in shapes))
        key = tuple(shape.key for shape in shapes)
        if key not in self._values:
            symbols = [symbol for symbol in map(self._symbol, shapes) if symbol]
            scalars = self._terminals.any_of(symbol for symbol in symbols if symbol.startswith("T"))
            others = [(symbol,) for symbol in symbols if not symbol.startswith("T")]
            self._values[key] = self._rules.new(*others, *([(scalars,)] if scalars else []))
        return self._values[key]

    def _symbol(self, shape: Shape) -> str | None:
        match shape.kind:
            case "string":
                return self._strings.terminal(shape)
            case "number":
                self._budget.spend(20 + len(shape.choices or ()))
                symbol = number_symbol(shape, self._terminals)
                self._budget.spend(_STEPS_FOR_MULTIPLES if symbol and symbol.startswith("%json") else 0)
                return symbol
            case "null" | "boolean":
                return self._terminals.any_of(map(json_literal, shape.choices or ()))
        if shape.key not in self._containers:
            self._containers[shape.key] = self._rules.new()
            self._unwritten.append((self._containers[shape.key], shape))
        return self._containers[shape.key]

    def _array(self, shape: Shape) -> Iterator[Alternative]:
        least, most = shape.counts("Items")
        is_set = any(shape.values("uniqueItems"))
        mark = (DISTINCT,) if is_set else ()
        if least > most or (is_set and not shape.positions and least > self._count(shape.item(0))):
            return
        positions = int(min(shape.positions, most))
        pieces = [(self._value(shape.item(index)), *mark) for index in range(positions)]
        if most > positions:
            rest = (self._value(shape.item(positions)), *mark)
            pieces.append(separated(self._rules, rest, max(least - positions, 1), most - positions))
        pieces[1:] = [(COMMA, *piece) for piece in pieces[1:]]
        ending: Alternative = ('"]"',)
        for piece in reversed(pieces[least:]):
            ending = (self._rules.new(('"]"',), (*piece, *ending)),)
        yield ('"["', *mark, *(symbol for piece in pieces[:least] for symbol in piece), *ending)

    def _count(self, term: Term) -> float:
        """No fewer than the values of a term."""
        return sum(
            len(shape.choices) if shape.choices else Range.of(shape).count if shape.kind == "number" else math.inf
            for shape in self._algebra.shapes(term)
        )

    def _object(self, shape: Shape) -> Iterator[Alternative]:
        least, most = shape.counts("Properties")
        names_term = tuple(shape.values("propertyNames"))
        name_shapes = self._name_shapes(names_term)
        any_name = self._terminals.any_of(map(self._strings.terminal, name_shapes))
        chosen = dict.fromkeys(name for each in name_shapes for name in self._strings.choices(each))
        names = shape.listed | chosen

        listed = []
        for name in names:
            is_allowed = not names_term or self._terminals.matches(any_name, json.dumps(name, ensure_ascii=False))
            value = self._value(self._algebra.member(shape, name) if is_allowed else (False,))
            listed.append(((json_literal(name), _COLON, value), name in shape.required))

        # A reader keeps one member for each name, so a repeated name must not count towards the least number.
        mark = (DISTINCT,) if least > 1 else ()
        unlisted = self._terminals.without(any_name, self._strings.among(names))
        others = [(name, *mark, _COLON, value) for name, value in self._unlisted(shape, unlisted, bool(names_term))]
        members = Members(self._rules, self._budget, listed, (self._rules.new(*others),) if others else None)
        return (('"{"', *(mark if others else ()), *inside, '"}"') for inside in members.between(least, most))

    def _name_shapes(self, term: Term) -> list[Shape]:
        """The names that `propertyNames` allows. pydantic refers to an enum of numbers there, and means their texts."""
        shapes = self._algebra.shapes(term)
        texts = [each for each in shapes if each.kind == "string"]
        if texts or not any(isinstance(each, dict) and "$ref" in each for each in term):
            return texts
        numbers = [number for each in shapes if each.kind == "number" for number in each.choices or ()]
        return [Shape("string", choices=tuple(map(json.dumps, numbers)))] if numbers else []

    def _unlisted(self, shape: Shape, names: str | None, may_be_empty: bool) -> Iterator[tuple[str, str]]:
        """For each set of patterns that a name which is not listed may match, those names and the rule of the value."""
        patterns = list(dict.fromkeys(pattern for each in shape.values("patternProperties") for pattern in each))
        sizes = range(len(patterns) + 1 if len(patterns) <= _MAX_OVERLAPPING else 2)
        for matched in (chosen for size in sizes for chosen in combinations(patterns, size)):
            term = shape.member(None, matched.__contains__)
            if not self._algebra.shapes(term):
                continue
            unmatched = self._terminals.any_of(self._strings.matching(each) for each in patterns if each not in matched)
            fitting = self._terminals.all_of([names, *map(self._strings.matching, matched)])
            fitting = self._terminals.without(fitting, unmatched)
            if patterns or may_be_empty:
                fitting = self._strings.unless_empty(fitting)
            if fitting:
                yield fitting, self._value(term)
