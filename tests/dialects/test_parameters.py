import json

import pytest

from infer_dialects.notations.parameters import Parameters

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def of(schema):
    return {"properties": {"v": schema}}


def branch(tag, schema):
    return {"properties": {"kind": {"const": tag}, "v": schema}}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (of(INTEGER), "2.0", 2),
        (of({"type": "number"}), "2", 2),
        (of({"type": ["string", "null"]}), "null", None),
        (of({"type": ["string", "null"]}), "none", "none"),
        (of(STRING | {"nullable": True}), "null", None),
        (of({"allOf": [{"type": ["string", "integer"]}, STRING]}), "5", "5"),
        (of({"allOf": [{"type": "number"}, INTEGER]}), "5", 5),
        (of({"enum": ["1", 2]}), "1", "1"),
        (of({"enum": ["1", 2]}), "2", 2),
        (of({"items": INTEGER}), "[1]", [1]),
        (of({}), '{"a": 1}', {"a": 1}),
        (of({"$ref": "#/$defs/a~1b"}) | {"$defs": {"a/b": STRING}}, "5", "5"),
        (of({"$ref": "#text"}) | {"$defs": {"T": STRING | {"$anchor": "text"}}}, "5", "5"),
        (of({"$ref": "#/$defs/U/anyOf/1"}) | {"$defs": {"U": {"anyOf": [INTEGER, STRING]}}}, "5", "5"),
        (of({"$ref": "#/$defs/A"}) | {"$defs": {"A": {"anyOf": [{"$ref": "#/$defs/A"}, INTEGER]}}}, "5", 5),
        ({"$ref": "#/definitions/A", "definitions": {"A": of(INTEGER)}}, "5", 5),
        ({"allOf": [{"properties": {"w": STRING}}, of({"type": "boolean"})]}, "True", True),
        ({"anyOf": [{"properties": {"w": INTEGER}}, of(STRING)]}, "5", "5"),
        ({"if": {}, "then": of(INTEGER)}, "5", 5),
        ({"additionalProperties": INTEGER}, "5", 5),
        ({"patternProperties": {"^v": INTEGER}}, "5", 5),
        ({"oneOf": [branch("count", INTEGER), branch("code", STRING)]}, "5", "5"),
        ({"oneOf": [branch("code", INTEGER), branch("name", STRING)]}, "5", 5),
        (branch("another", INTEGER), "5", 5),
        ({"properties": {}}, "5", "5"),
    ],
)
def test_a_value_takes_its_type_through_any_composition(schema, text, value):
    found = json.loads(Parameters(schema).types_of("v", {"kind": "code"}).json_of(text))
    assert (found, type(found)) == (value, type(value))


def test_shared_definitions_are_visited_once():
    definitions = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"} for _ in "ab"]} for n in range(60)} | {"60": INTEGER}
    assert Parameters(of({"$ref": "#/$defs/0"}) | {"$defs": definitions}).types_of("v", {}).json_of("5") == "5"
