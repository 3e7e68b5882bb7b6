"""Reads a schema into shapes, by intersecting and subtracting them as its applicators say."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from infer.text.schemas.document import KINDS, Document, Node, Schema
from infer.text.schemas.limits import Budget, SchemaError
from infer.text.schemas.shapes import KEYWORDS, Shape, Term, items_of, kind_of
from infer.text.schemas.strings import Strings

_Path = tuple[int, ...]
"""The references that have been followed for one value. To meet one again is to go round for ever."""

_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_DEPENDENCIES = ("dependentRequired", "dependentSchemas", "dependencies")


class _Inexpressible(SchemaError):
    """The values that break a keyword are no union of shapes."""


class Algebra:
    """The shapes of one document's schemas. They hold only valid values, and may lack some where schemas overlap."""

    def __init__(self, root: Node, strings: Strings, budget: Budget) -> None:
        self._document = Document(root)
        self._strings = strings
        self._budget = budget
        self._everything = [
            Shape(kind, choices={"null": (None,), "boolean": (True, False)}.get(kind)) for kind in KINDS
        ]
        # Schemas are known by their identity, so each entry also keeps its schemas alive.
        self._shapes: dict[tuple[int, ...], tuple[Term, list[Shape] | None]] = {}
        self._derived: dict[tuple[str, int], tuple[object, Node]] = {}
        self._differences: dict[tuple[tuple[int, ...], int], tuple[Term, Schema, list[Shape] | None]] = {}

    def shapes(self, term: Term) -> list[Shape]:
        shapes = self._shapes_unless_in_progress(term)
        assert shapes is not None
        return shapes

    def member(self, shape: Shape, name: str) -> Term:
        self._budget.spend(len(shape.parts))
        return shape.member(name, lambda pattern: self._strings.is_match(pattern, name))

    def _shapes_unless_in_progress(self, term: Term) -> list[Shape] | None:
        schemas = {id(schema): schema for schema in term if schema is not True}
        key = tuple(schemas)
        if key not in self._shapes:
            self._shapes[key] = (term, None)
            shapes = self._everything
            for schema in schemas.values():
                shapes = self._intersect(shapes, schema, ())
            self._shapes[key] = (term, shapes)
        return self._shapes[key][1]

    # Intersection

    def _intersect(self, shapes: list[Shape], schema: Schema, path: _Path) -> list[Shape]:
        if isinstance(schema, bool) or not shapes:
            return shapes if schema else []
        self._budget.spend(sum(1 + len(shape.parts) // 8 for shape in shapes) + len(schema))
        self._document.check(schema)
        nulls = [shape for shape in shapes if shape.kind == "null" and schema.get("nullable") is True]
        if "type" in schema:
            shapes = [typed for shape in shapes if (typed := _of_type(shape, schema["type"]))]
        # Properties are written in the order in which the schema comes to them.
        if "properties" not in schema:
            shapes = [shape.meeting(schema) for shape in shapes]
        for keyword in schema:
            shapes = self._apply(shapes, keyword, schema, path)
        return shapes + nulls

    def _apply(self, shapes: list[Shape], keyword: str, node: Node, path: _Path) -> list[Shape]:
        value = node[keyword]
        match keyword:
            case "properties":
                return [shape.meeting(node) for shape in shapes]
            case "const" | "enum":
                return self._among(shapes, [value] if keyword == "const" else value)
            case "$ref":
                return self._intersect(shapes, self._document.resolve(node, path), (*path, id(node)))
            case "allOf":
                for schema in value:
                    shapes = self._intersect(shapes, schema, path)
            case "anyOf":
                distinct = {shape.key: shape for schema in value for shape in self._intersect(shapes, schema, path)}
                return list(distinct.values())
            case "oneOf":
                return self._one_of(shapes, node, path)
            case "not":
                return self._subtract_all(shapes, [value], path, "not")
            case "if":
                matching = self._intersect(self._intersect(shapes, value, path), node.get("then", True), path)
                otherwise = self._intersect(shapes, node.get("else", True), path)
                return matching + self._subtract_all(otherwise, [value], path, "if")
            case _ if keyword in _DEPENDENCIES:
                for name, needs in value.items():
                    needed = self._derive("needs", needs, {"required": needs}) if isinstance(needs, list) else needs
                    present = [shape.meeting({"required": [name]}) for shape in shapes if shape.kind == "object"]
                    absent = [shape.meeting({"properties": {name: False}}) for shape in shapes]
                    shapes = self._intersect(present, needed, path) + absent
        return shapes

    def _among(self, shapes: list[Shape], values: list[Any]) -> list[Shape]:
        found = []
        for shape in shapes:
            self._budget.spend(1 + (len(values) + len(shape.choices or ())) // 8)
            own = [value for value in values if kind_of(value) == shape.kind]
            if shape.kind in ("array", "object"):
                found += [shape.meeting(self._exactly(value)) for value in own]
                continue
            allowed = set(own if shape.choices is None else shape.choices)
            choices = tuple(value for value in own if value in allowed)
            if choices:
                found.append(replace(shape, choices=choices))
        return found

    def _exactly(self, value: list[Any] | dict[str, Any]) -> Node:
        """The schema of one array or object."""
        self._budget.spend(len(value))
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            return self._derive("const", value, {"prefixItems": items, "minItems": len(items), "maxItems": len(items)})
        members = {name: {"const": item} for name, item in value.items()}
        return self._derive(
            "const", value, {"properties": members, "required": [*value], "additionalProperties": False}
        )

    def _one_of(self, shapes: list[Shape], node: Node, path: _Path) -> list[Shape]:
        """Each branch, less all the others."""
        branches = node["oneOf"]
        discriminator = node.get("discriminator")
        tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        distinct_tag = self._distinct_tag(branches)
        are_distinct = distinct_tag is not None or _are_distinct_texts(branches)
        found = []
        for index, branch in enumerate(branches):
            own = self._intersect(shapes, branch, path)
            # A reader picks the branch by its tag, so that is written even if it has a default.
            for name in (tag, distinct_tag):
                if isinstance(name, str):
                    own = [shape.meeting({"required": [name]}) if name in shape.listed else shape for shape in own]
            others = [] if are_distinct else branches[:index] + branches[index + 1 :]
            found += self._subtract_all(own, others, path, "oneOf")
        return found

    def _distinct_tag(self, branches: list[Schema]) -> str | None:
        """A property that has a constant of its own in each branch. No two branches then need comparing."""
        tables = []
        for branch in branches:
            if isinstance(branch, dict) and branch.keys() == {"$ref"}:
                self._document.check(branch)
                branch = self._document.resolve(branch)
            if not isinstance(branch, dict) or branch.get("type") != "object" or "nullable" in branch:
                return None
            self._document.check(branch)
            tables.append(branch.get("properties", {}))
        for name in tables[0] if len(tables) > 1 else ():
            self._budget.spend(len(tables))
            if _are_distinct_texts([table.get(name, True) for table in tables]):
                return str(name)
        return None

    def _derive(self, purpose: str, source: object, schema: Node) -> Node:
        """One schema for each source and purpose, so that a recursive schema comes to finitely many terms."""
        return self._derived.setdefault((purpose, id(source)), (source, schema))[1]

    # Subtraction

    def _subtract_all(self, shapes: list[Shape], schemas: Sequence[Schema], path: _Path, cause: str) -> list[Shape]:
        try:
            return self._less_each(shapes, schemas, path)
        except _Inexpressible as error:
            raise SchemaError(f"{cause} would need values that break {error}, which is not supported") from None

    def _less_each(self, shapes: list[Shape], schemas: Sequence[Schema], path: _Path) -> list[Shape]:
        for schema in schemas:
            shapes = [rest for shape in shapes for rest in self._subtract(shape, schema, path)]
        return shapes

    def _subtract(self, shape: Shape, schema: Schema, path: _Path) -> list[Shape]:
        """Values of the shape that break the schema. It is the shape itself if they all do."""
        if isinstance(schema, bool):
            return [] if schema else [shape]
        self._budget.spend(2 + len(schema) + len(shape.parts))
        self._document.check(schema)
        if shape.kind == "null" and schema.get("nullable") is True:
            return []
        if "type" in schema and not _of_type(shape, schema["type"]):
            return [shape]
        tagged = self._told_by_tag(shape, schema) if shape.kind == "object" else None
        if tagged:
            return [tagged]
        found: list[Shape] = []
        inexpressible = None
        for keyword in schema:
            try:
                found += self._breaking(shape, keyword, schema, path)
            except _Inexpressible as error:
                inexpressible = error
            if shape in found:
                return [shape]
        if inexpressible and not found:
            raise inexpressible
        return found

    def _told_by_tag(self, shape: Shape, node: Node) -> Shape | None:
        """The shape, with a property whose constant value tells it from the node. An optional one becomes required."""
        self._budget.spend(len(node.get("properties", ())) // 8)
        optional = None
        for name, schema in node.get("properties", {}).items():
            is_tag = name in shape.listed and isinstance(schema, dict) and ("const" in schema or "enum" in schema)
            if is_tag and self._is_disjoint(self.member(shape, name), schema):
                if name in shape.required:
                    return shape
                if self._shapes_unless_in_progress(self.member(shape, name)):
                    optional = optional or shape.meeting({"required": [name]})
        return optional

    def _breaking(self, shape: Shape, keyword: str, node: Node, path: _Path) -> list[Shape]:
        """Values of the shape that break one keyword."""
        value = node[keyword]
        match keyword:
            case "type":
                typed = _of_type(shape, value)
                if typed is not shape and shape.choices is None:
                    raise _Inexpressible("the type integer")
                return [] if typed is shape else _keeping(shape, [each for each in shape.choices or () if each % 1])
            case "const" | "enum":
                return self._not_among(shape, [value] if keyword == "const" else value)
            case "$ref":
                return self._subtract(shape, self._document.resolve(node, path), (*path, id(node)))
            case "allOf":
                return [rest for schema in value for rest in self._subtract(shape, schema, path)]
            case "anyOf" | "oneOf":
                return self._less_each([shape], value, path)
            case "not":
                return self._intersect([shape], value, path)
            case "if":
                raise _Inexpressible(keyword)
            case _ if keyword in _DEPENDENCIES and shape.kind == "object":
                raise _Inexpressible(keyword)
            case _ if keyword not in KEYWORDS[shape.kind] or (keyword == "uniqueItems" and not value):
                return []
            case _ if keyword in _OPPOSITE_BOUNDS:
                # A flag of draft 4 only moves the bound itself, which is then left out.
                return [] if isinstance(value, bool) else [shape.meeting({_OPPOSITE_BOUNDS[keyword]: value})]
            case _ if keyword.startswith("min"):
                return [shape.meeting({f"max{keyword[3:]}": value - 1})] if value else []
            case _ if keyword.startswith("max"):
                return [shape.meeting({f"min{keyword[3:]}": value + 1})]
            case "pattern":
                return [replace(shape, excluded_patterns=(*shape.excluded_patterns, value))]
            case "required":
                return [self._lacking(shape, name) for name in value if name not in shape.required]
            case "properties":
                return [broken for name, schema in value.items() for broken in self._with_bad(shape, name, schema)]
            case "additionalProperties" if "patternProperties" not in node:
                others = [name for name in shape.listed if name not in node.get("properties", ())]
                found = [broken for name in others for broken in self._with_bad(shape, name, value)]
                if found or value is True or False in shape.values("additionalProperties"):
                    return found
            case "items" | "prefixItems":
                return list(self._with_bad_item(shape, node))
        raise _Inexpressible(keyword)

    def _not_among(self, shape: Shape, values: list[Any]) -> list[Shape]:
        self._budget.spend((len(values) + len(shape.choices or ())) // 8)
        own = [value for value in values if kind_of(value) == shape.kind]
        if not own:
            return [shape]
        if shape.kind in ("array", "object"):
            return self._less_each([shape], list(map(self._exactly, own)), ())
        if shape.choices is not None:
            excluded = set(own)
            return _keeping(shape, [choice for choice in shape.choices if choice not in excluded])
        if shape.kind == "string":
            return [replace(shape, excluded_texts=(*shape.excluded_texts, *own))]
        self._budget.spend(len(own))
        gaps = pairwise([None, *sorted(own), None])
        return [shape.meeting({"exclusiveMinimum": low, "exclusiveMaximum": high}) for low, high in gaps]

    def _lacking(self, shape: Shape, name: str) -> Shape:
        is_absent = any(schema is False for schema in self.member(shape, name))
        return shape if is_absent else shape.meeting({"properties": {name: False}})

    def _with_bad(self, shape: Shape, name: str, schema: Schema) -> list[Shape]:
        """The shape, with a property that is there and breaks a schema."""
        term = self.member(shape, name)
        if schema is True or any(each is False for each in term):
            return []
        if self._is_disjoint(term, schema):
            return [shape if name in shape.required else shape.meeting({"required": [name]})]
        return [shape.meeting({"required": [name], "properties": {name: bad}}) for bad in self._negations(term, schema)]

    def _with_bad_item(self, shape: Shape, node: Node) -> Iterator[Shape]:
        """Of the items that share a schema, only the first is ever made to break it."""
        first, rest = items_of(node)
        for index, schema in enumerate([*first, rest]):
            self._budget.spend(1 + index // 8)
            term = shape.item(index)
            if self._is_disjoint(term, schema):
                yield shape if shape.counts("Items")[0] > index else shape.meeting({"minItems": index + 1})
            elif schema is not True:
                for bad in self._negations(term, schema):
                    yield shape.meeting({"minItems": index + 1, "prefixItems": [True] * index + [bad]})

    def _negations(self, term: Term, schema: Schema) -> list[Node]:
        """The schema's negation, unless no value of the term meets that."""
        negation = self._derive("not", schema, {"not": schema})
        return [] if self._remainders(term, schema) == [] else [negation]

    def _is_disjoint(self, term: Term, schema: Schema) -> bool:
        """Whether no value of the term meets the schema. False where that is not known."""
        remainders = self._remainders(term, schema)
        return remainders is not None and remainders == self.shapes(term)

    def _remainders(self, term: Term, schema: Schema) -> list[Shape] | None:
        """The term's shapes less the schema. None if that is the very question that led here."""
        key = (tuple(map(id, term)), id(schema))
        if key not in self._differences:
            shapes = self._shapes_unless_in_progress(term)
            if shapes is None:
                return None
            self._differences[key] = (term, schema, None)
            try:
                self._differences[key] = (term, schema, self._less_each(shapes, [schema], ()))
            except _Inexpressible:  # No value of this member is made to break the schema, and another may be.
                self._differences[key] = (term, schema, [])
        return self._differences[key][2]


def _of_type(shape: Shape, types: str | list[str]) -> Shape | None:
    names = [types] if isinstance(types, str) else types
    if shape.kind == "number" and "number" not in names and "integer" in names:
        return shape if shape.is_integer else replace(shape, is_integer=True)
    return shape if shape.kind in names else None


def _keeping(shape: Shape, choices: list[Any]) -> list[Shape]:
    if len(choices) == len(shape.choices or ()):
        return [shape]
    return [replace(shape, choices=tuple(choices))] if choices else []


def _are_distinct_texts(branches: list[Schema]) -> bool:
    """Whether each schema allows one string, and no two allow the same."""
    texts = [
        branch.get("const") if isinstance(branch, dict) and "nullable" not in branch else None for branch in branches
    ]
    return all(isinstance(text, str) for text in texts) and len(set(texts)) == len(texts)
