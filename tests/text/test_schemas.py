"""What a schema allows is judged by the `jsonschema` package, pydantic, Python's `re` and arithmetic."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import itertools
import json
import random
import re
import uuid
import zoneinfo
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import jsonschema
import numpy as np
import pydantic
import pytest
from pydantic import BaseModel, Field

from infer.errors import InferError, UsageError
from infer.text import grammar_cache, masks
from infer.text.reply_parser import ReplyFormat

TEXT, FLAG, INTEGER = {"type": "string"}, {"type": "boolean"}, {"type": "integer"}


def object_of(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def set_of(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


class Writer:
    """Asks a tokenizer's masks directly."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.pieces = [tokenizer.token_bytes(id) for id in range(tokenizer.vocab_size)]
        self.ends = list(tokenizer.end_ids)

    def matcher(self, schema):
        return self.tokenizer.masks().matcher(ReplyFormat(), schema, None, len(self.pieces), "json_schema")

    def takes(self, schema, text):
        """Whether the text can be written, each time with the longest token that is allowed."""
        matcher, rest = self.matcher(schema), text.encode()
        while rest:
            fitting = [id for id in np.flatnonzero(matcher.allowed()) if rest.startswith(self.pieces[id] or b"\xff")]
            if not fitting:
                return False
            token = int(max(fitting, key=lambda id: len(self.pieces[id])))
            matcher.accept(token)
            rest = rest[len(self.pieces[token]) :]
        return bool(matcher.allowed()[self.ends].any())

    def takes_value(self, schema, value):
        return self.takes(schema, json.dumps(value, ensure_ascii=False))

    def samples(self, schema, count=4):
        """The replies, of those that end soon enough, of a random model that likes punctuation."""
        weights = np.array([20.0 if re.search(rb'["\]},@]', piece) else 1.0 for piece in self.pieces])
        weights[self.ends] = 20
        for seed in range(count):
            generator, matcher, text = np.random.default_rng(seed), self.matcher(schema), b""
            for _ in range(300):
                token = int(np.argmax(matcher.allowed() * weights / generator.exponential(size=len(weights))))
                if token in self.ends:
                    yield text.decode()
                    break
                matcher.accept(token)
                text += self.pieces[token]

    def check(self, schema, good, bad=()):
        """The values are first put to `jsonschema`, and random replies then are too."""
        validator = jsonschema.validators.validator_for(schema)(schema)
        for value, is_valid in [*((value, True) for value in good), *((value, False) for value in bad)]:
            assert validator.is_valid(value) == is_valid, value
            assert self.takes_value(schema, value) == is_valid, value
        for text in self.samples(schema):
            validator.validate(json.loads(text))


@pytest.fixture(scope="module")
def writer(load):
    return Writer(load("qwen3/hf"))


# As pydantic writes them


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    purrs: bool = True


class Dog(BaseModel):
    kind: Literal["dog", "pup"] = "dog"


class Point(BaseModel, frozen=True):
    x: bool
    y: Literal["a", "b"]


class Tree(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    children: list["Tree"] = Field([], max_length=2)


class Pair(NamedTuple):
    first: int
    second: str = "x"


@pytest.mark.parametrize(
    ("kind", "example"),
    [
        (Tree, {"pet": {"kind": "pup"}, "children": [{"pet": {"kind": "cat", "purrs": False}}]}),
        (set[str], ["a", "ab", ""]),
        (set[float] | None, [1.0, 1.5, 1e-05]),
        (frozenset[Point], [{"x": True, "y": "a"}, {"x": True, "y": "b"}]),
        (tuple[int, str], [1, "a"]),
        (tuple[()], []),
        (Pair, [1]),
        (dict[Literal["a", "b"], int], {"b": 1}),
        (dict[uuid.UUID, bool], {"123e4567-e89b-12d3-a456-426614174000": True}),
        (Annotated[dict[Annotated[str, Field(max_length=1)], bool], Field(min_length=2)], {"a": True, "b": True}),
        (Annotated[int, Field(ge=-(2**63), lt=2**63)], 2**63 - 1),
        (Annotated[float, Field(gt=0, lt=1)], 0.001),
        (Annotated[float, Field(multiple_of=0.25, ge=-1, le=9)], 1.5),
        (Annotated[str, Field(pattern=r"(?i)^[a-zé]+\s\d$")], "Été 1"),
        (datetime.date, "2024-02-29"),
        (datetime.datetime, "1999-12-31T23:59:59.5+01:00"),
        (datetime.time, "08:30:00Z"),
        (datetime.timedelta, "P3DT4H"),
        (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
        (pydantic.Base64Bytes, "aGk="),
        (pydantic.SecretStr, "a b"),
        (pydantic.JsonValue, {"a": [1, None]}),
        (Path, "a/b c"),
        (re.Pattern, r"^(a|b\d{2,5})+[a-z_]$"),
        (ipaddress.IPv6Address, "2001:db8::1"),
        (ipaddress.IPv4Network, "172.16.0.0/12"),
        (ipaddress.IPv6Network, "fe80::/10"),
        (pydantic.IPvAnyInterface, "10.1.2.3/8"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_pydantic_reads_what_its_schema_allows(writer, kind, example):
    adapter = pydantic.TypeAdapter(kind)
    schema = adapter.json_schema()
    writer.check(schema, [example])
    for text in writer.samples(schema):
        adapter.validate_json(text)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2000-02-29", "1900-02-29"),
        ("uri", "https://me@example.com:8080/a%20b?c=d#e", "example.com"),
        ("uri", "file:///etc/hosts", "http://a b"),
        ("uri-reference", "../a?b", "a b"),
        ("email", "o'neil.a+b@example.co.uk", "a..b@example.com"),
        ("multi-host-uri", "postgres://u:p@a:1,b:2/db", "postgres"),
        ("ipv4network", "10.0.0.0/8", "10.0.0.1/8"),
        ("fraction", str(fractions.Fraction(-1, 3)), "1/0"),
    ],
)
def test_a_format_is_enforced(writer, name, good, bad):
    schema = {"type": "string", "format": name}
    assert writer.takes_value(schema, good) and not writer.takes_value(schema, bad)


def test_a_decimal_is_only_its_digits(writer):
    """Pydantic 2.12 writes this for five digits with two places. Its first branch has no end."""
    schema = TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"}
    writer.check(schema, ["-123.45", "7"], ["", "."])
    for text in writer.samples(schema, 10):
        assert abs(decimal.Decimal(json.loads(text))) < 1000


def test_the_decimal_of_a_class_is_a_number(puppet_of):
    price = pydantic.create_model("Price", amount=(decimal.Decimal, ...))
    model = puppet_of("qwen3/hf")
    assert model.say('{"amount": "1.50"}', json_schema=price).text == '{"amount": "1.50"}'
    assert "free" not in model.say('{"amount": "free"}', json_schema=price, max_tokens=20).text


def test_an_encoding_in_base64_is_enforced(writer):
    schema = TEXT | {"contentEncoding": "base64"}
    assert writer.takes_value(schema, "aGk=") and not writer.takes_value(schema, "hi!")


# As Zod writes them

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
RECORD = {"type": "object", "additionalProperties": FLAG}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (RECORD | {"propertyNames": TEXT}, [{"é": True}], [{"a": 1}]),
        (RECORD | {"propertyNames": {"pattern": "^[a-z]+$", "maxLength": 2}}, [{"ab": True}], [{"abc": True}]),
        (RECORD | {"propertyNames": {"enum": ["a", "b"]}, "required": ["a"]}, [{"a": True}], [{"a": True, "c": True}]),
        (object_of(long=FLAG) | {"propertyNames": {"maxLength": 1}}, [{"a": 1}], [{"long": True}]),
        ({"anyOf": [{"not": {}}, TEXT]}, ["a"], [None]),
        (object_of(a={"not": {}}), [{}], [{"a": 1}]),
        (DRAFT_7 | {"type": "array", "items": [TEXT], "additionalItems": FLAG}, [["a", True]], [["a", "b"]]),
        (object_of(a=INTEGER, b={"$ref": "#/properties/a"}, c={"$ref": "#"}), [{"c": {"b": 1}}], [{"c": {"b": "x"}}]),
        ({"allOf": [object_of("a", a=TEXT), object_of("b", b=FLAG)]}, [{"a": "", "b": True}], [{"a": ""}]),
        ({"oneOf": [object_of("a", a=TEXT), object_of("b", b=TEXT)]}, [{"a": ""}, {"b": ""}], [{"a": "", "b": ""}]),
        ({"oneOf": [object_of(k={"const": "a"}), object_of(k={"const": "b"})]}, [{"k": "b"}], [{}]),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 3.4e38}, [-(10**300), 0.5], [10**39]),
        (TEXT | {"format": "ends_with", "allOf": [{"pattern": "^a.*"}, {"pattern": r".*\/$"}]}, ["a/"], ["b/"]),
        (TEXT | {"format": "time", "pattern": r"^\d\d:\d\d$"}, ["08:30"], ["8:30"]),
        ({"$id": "http://x/a", "$ref": "b#n", "$defs": {"b": {"$id": "b", "$anchor": "n", **FLAG}}}, [True], [1]),
        ({"if": INTEGER | {"minimum": 0}, "then": {"maximum": 3}, "type": "integer"}, [-9, 3], [4]),
        (object_of(a=FLAG, b=FLAG) | {"dependentRequired": {"a": ["b"]}}, [{"b": True}], [{"a": True}]),
    ],
    ids=itertools.count(),
)
def test_a_schema_is_enforced(writer, schema, good, bad):
    writer.check(schema, good, bad)


def test_the_nullable_of_openapi_allows_null(writer):
    schema = {"type": "string", "enum": ["a"], "nullable": True}
    assert [writer.takes_value(schema, value) for value in (None, "a", "b")] == [True, True, False]


@pytest.mark.parametrize(
    ("pattern", "alphabet"),
    [
        (r"^(?!\.)(?!.*\.\.)([a-z.]*)[a-z]@[a-z]$", "a.@"),
        (r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?)?)$", "P1WTH"),
        (r"^(?=.{1,3}\.?$)a+(?:\.a+)*\.?$", "a."),
        (r"^(?=.*[A-Z])(?=.*\d).{3,}$", "Aa1"),
        (r"^((?!ab).)*$", "abc"),
        (r"\ba+\b|-\B", "ab-"),
        (r"(^|,)a(,|$)", "ab,"),
        (r'^[^"]\\n?"(?!\t)', '"\\n\t'),
        (r"^$|^(?:é{2}|[\u0000-\x1fb])+$", "éb\x01"),
        (r"(?ix) a (?-i:b) # comment", "aAbB"),
    ],
)
def test_a_pattern_matches_what_python_matches(writer, pattern, alphabet):
    texts = ("".join(letters) for size in range(5) for letters in itertools.product(alphabet, repeat=size))
    for text in texts:
        assert writer.takes_value(TEXT | {"pattern": pattern}, text) == bool(re.search(pattern, text)), text


def test_a_pattern_has_the_classes_of_unicode(writer):
    """The first is Zod's for an emoji."""
    emoji = TEXT | {"format": "emoji", "pattern": r"^(\p{Extended_Pictographic}|\p{Emoji_Component})+$"}
    assert writer.takes_value(emoji, "🙂") and not writer.takes_value(emoji, "a")
    name = TEXT | {"pattern": r"^\p{Lu}\P{L}[[:digit:]]\uD83D\uDE42$"}
    assert writer.takes_value(name, "É\n1🙂") and not writer.takes_value(name, "é\n1🙂")


@pytest.mark.parametrize("step", ["0.01", "0.05", "0.3", "2.5", "5", "7"])
def test_a_multiple_is_exact_in_decimals(writer, step):
    schema = {"type": "number", "multipleOf": float(step), "exclusiveMinimum": -5, "maximum": 21}
    for text in ["-5", "-2.5", "0", "0.1", "0.15", "0.155", "0.9", "1", "7.5", "14", "15", "21", "25"]:
        value = fractions.Fraction(text)
        assert writer.takes(schema, text) == (value % fractions.Fraction(step) == 0 and -5 < value <= 21), text


BOUNDS = [-1000, -10.5, -1, -0.05, 0, 0.001, 0.0019, 0.1, 1, 9.99, 10, 10.5, 99, 100, 120, 2**53]


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize("keyword", ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"])
def test_a_bound_is_exact(writer, kind, keyword):
    for bound in BOUNDS:
        schema = {"type": kind, keyword: bound}
        for value in BOUNDS:
            assert writer.takes_value(schema, value) == jsonschema.Draft202012Validator(schema).is_valid(value)


def test_digits_that_round_to_an_exclusive_bound_are_not_allowed(writer):
    assert not writer.takes({"type": "number", "exclusiveMaximum": 1}, "0.99999999999999999999")


@pytest.mark.parametrize("is_closed", [True, False])
@pytest.mark.parametrize(("least", "most"), [(0, 9), (2, 9), (0, 2), (3, 3), (4, 5)])
def test_properties_are_counted(writer, least, most, is_closed):
    schema = object_of("c", **dict.fromkeys("abcd", FLAG))
    schema |= {"minProperties": least, "maxProperties": most, "additionalProperties": not is_closed}
    for size in range(7):
        for names in itertools.combinations("abcdxy", size):
            value = dict.fromkeys(names, True)
            assert writer.takes_value(schema, value) == jsonschema.Draft202012Validator(schema).is_valid(value)


def random_schema(generator, depth):
    def inner():
        return random_schema(generator, depth - 1)

    def some(names):
        return generator.sample(names, generator.randint(0, len(names) - 1))

    count = generator.randint(0, 2)
    plain = [
        lambda: {"type": some(["null", "integer", "number", "string", "array", "object"]) or "boolean"},
        lambda: {"enum": some([None, True, 0, 1, 1.5, "", "a", [], [1], {"a": 1}])},
        lambda: {"const": generator.choice(["a", "b", 1])},
        lambda: {generator.choice(["min", "max"]) + generator.choice(["imum", "Length", "Items", "Properties"]): count},
        lambda: {"pattern": generator.choice(["a", "^a", "^[ab]*$"])},
        lambda: {"required": some(["a", "b", "c"])},
        lambda: {"uniqueItems": True},
    ]
    nested = [
        lambda: {generator.choice(["allOf", "anyOf", "oneOf", "oneOf", "prefixItems"]): [inner(), inner()]},
        lambda: {generator.choice(["not", "items", "additionalProperties", "propertyNames"]): inner()},
        lambda: {"type": "object", "properties": {name: inner() for name in some(["a", "b", "c"])}},
        lambda: {"properties": {"a": {"$ref": "#"}}},
        lambda: {"patternProperties": {"^a": inner(), "b$": inner()}},
        lambda: {"if": inner(), "then": inner(), "else": inner()},
    ]
    makers = generator.choices(plain + nested * 2 if depth else plain, k=generator.randint(1, 3))
    return {keyword: value for make in makers for keyword, value in make().items()}


VALUES = [None, True, 0, 1, 1.5, 3, "", "a", "ba", "xyz", [], [1], [1, 1], ["a", 1], {}, {"a": 1}, {"b": "a"}]
VALUES += [{"a": {"a": 1}}, {"a": "a", "b": 1}, {"ab": None}, {"c": []}, [[], {"a": 1}, None]]


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 3000), marks=pytest.mark.thorough)], ids=str)
def test_no_composition_of_keywords_allows_an_invalid_value(writer, seeds):
    compiled = 0
    for seed in seeds:
        schema = random_schema(random.Random(seed), 2)
        validator = jsonschema.Draft202012Validator(schema)
        try:
            taken = [value for value in VALUES if writer.takes_value(schema, value)]
        except UsageError as error:
            assert re.search("Unsatisfiable|would need values that break|limit", str(error)), schema
            continue
        compiled += 1
        for value in (*taken, *map(json.loads, writer.samples(schema, 2))):
            assert validator.is_valid(value), (schema, value)
        if not re.search("'(not|oneOf|if)'", str(schema)):
            has_an_order = [value for value in VALUES if isinstance(value, dict) and len(value) > 1]
            assert all(value in taken + has_an_order for value in filter(validator.is_valid, VALUES)), schema
    assert compiled > len(seeds) * 0.7


# Sets


@pytest.mark.parametrize(
    ("items", "good", "bad"),
    [
        (TEXT, '["a", "ab", "a\\"", "", "],"]', '["a\\"", "b", "a\\""]'),
        ({"type": "number"}, "[1.0, 10, 1.01, 0.1, -0.5, 0]", "[1, 1.0]"),
        ({"type": "number"}, "[1e2, 1e3]", "[100, 1e2]"),
        ({"type": "number"}, "[0.3, 0.30000000000000004]", "[0.3, 0.29999999999999999]"),
        (INTEGER, "[0, -1]", "[0, -0]"),
        ({}, '[1, "1", true, [1, 1], [1]]', '[{"a": 1, "b": 2}, {"b": 2, "a": 1.0}]'),
        (set_of(INTEGER), "[[1, 2], [2, 1], []]", "[[1], [2, 2]]"),
    ],
)
def test_a_set_has_no_duplicates(writer, items, good, bad):
    assert writer.takes(set_of(items), good) and not writer.takes(set_of(items), bad)
    assert writer.takes({"type": "array"}, bad)


@pytest.mark.parametrize(
    ("items", "count"),
    [
        (FLAG, 2),
        ({"enum": ["a", "ab", "abc", "b"]}, 4),
        (INTEGER | {"minimum": -1, "maximum": 11}, 13),
        ({"type": "number", "multipleOf": 0.5, "minimum": 0, "maximum": 2}, 5),
        (object_of("ab", a=FLAG, b=TEXT | {"pattern": "^[xy]$"}) | {"additionalProperties": False}, 4),
    ],
)
def test_a_set_never_starts_an_item_that_it_cannot_finish(writer, items, count):
    for schema in (set_of(items, minItems=count), set_of(items)):
        texts = list(writer.samples(schema, 5))
        assert len(texts) == 5
        for text in texts:
            jsonschema.validate(json.loads(text), schema)


def test_a_list_in_another_branch_may_repeat(writer):
    branches = [object_of("kv", k={"const": "set"}, v=set_of(FLAG)), object_of("kv", k={"const": "list"}, v={})]
    writer.check({"oneOf": branches}, [{"k": "list", "v": [True, True]}], [{"k": "set", "v": [True, True]}])


def test_an_array_that_turns_out_to_be_a_list_may_repeat(writer):
    writer.check({"anyOf": [set_of(INTEGER), {"type": "array", "items": FLAG}]}, [[True, False, True]], [[1, 1]])


def test_a_set_that_runs_out_of_items_fails_the_reply(writer):
    with pytest.raises(InferError, match="already in it"):
        list(writer.samples(set_of(TEXT | {"pattern": "^[ab]$"}, minItems=3)))


def test_a_repeated_name_does_not_count_as_another_property(writer):
    assert not writer.takes(RECORD | {"minProperties": 2}, '{"a": true, "a": true}')


@pytest.mark.parametrize("special", [True, False])
def test_a_set_holds_after_reasoning_and_in_each_strict_call(puppet, special):
    model = puppet(r"</think>\n\n", special=special)
    schema = object_of("v", v=set_of({"enum": [1, 2]}))
    reply = model.say('<think>\n["a", "a"]\n</think>\n\n{"v": [1, 1]}', json_schema=schema, max_tokens=60)
    assert reply.reasoning == '["a", "a"]' and reply.text.startswith('{"v": [1, 2')

    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    call = '<tool_call>\n{"name": "f", "arguments": {"v": [1, 1]}}\n</tool_call>'
    for choice in ("auto", "required"):
        reply = model.say(f"{call}\n{call}", tools=tools, tool_choice=choice)
        assert [json.loads(each.arguments) for each in reply.tool_calls] == [{"v": [1, 2]}] * 2


# Refusals and cost


def chain(length):
    links = {f"d{n}": object_of("a", a={"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": TEXT}}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: {"pattern": "(?<=a)b"}, "look-behind"),
        (lambda: {"pattern": r"(a)\1"}, "back-reference"),
        (lambda: {"pattern": "[a"}, "ends inside a class"),
        (lambda: {"pattern": r"\p{Nothing}"}, "Nothing"),
        (lambda: {"unevaluatedProperties": False}, "unevaluatedProperties"),
        (lambda: {"oneOf": [{"type": "number"}, INTEGER]}, "oneOf would need values that break the type integer"),
        (lambda: {"minLength": "3"}, "minLength is '3', and should be a count"),
        (lambda: {"$ref": "#"}, "back to itself"),
        (lambda: {"$ref": "https://example.invalid/a.json"}, "nothing inside the schema"),
        (lambda: object_of("a", a={"$ref": "#"}), "Unsatisfiable"),
        (lambda: set_of(FLAG, minItems=3), "Unsatisfiable"),
        (lambda: {"enum": list(range(100_001))}, "100,000 values"),
        (lambda: {"const": "a" * (5 << 20)}, "characters"),
        (lambda: {"pattern": "a" * 20_001}, "20,000 characters"),
        (lambda: json.loads('{"items": ' * 130 + "{}" + "}" * 130), "128 deep"),
        (lambda: chain(300), "rules deep"),
        (lambda: object_of(**{f"p{n}": {} for n in range(99)}) | {"maxProperties": 50}, "counts 50 of 99"),
        (lambda: {"anyOf": [{"type": "integer", "multipleOf": n} for n in range(2, 2000)]}, "steps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(writer, make, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        writer.matcher(make())


@pytest.mark.thorough
def test_unions_that_multiply_out_are_refused(writer):
    with pytest.raises(UsageError, match="steps"):
        writer.matcher({"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]})


@pytest.mark.thorough
def test_large_schemas_are_taken(writer):
    assert writer.takes(object_of(**{f"p{n}": FLAG for n in range(3000)}), '{"p7": true, "p2999": false}')
    assert writer.takes({"oneOf": [object_of(k={"const": f"t{n}"}) for n in range(1000)]}, '{"k": "t999"}')


def test_endless_forced_text_is_not_spelled_out_in_advance(writer):
    pattern = "^((a{1000}){1000}){1000}$"
    endless = [TEXT | {"pattern": pattern}, {"type": "array", "items": {"const": "a" * 9999}, "minItems": 10**6}]
    by_regex = writer.tokenizer.masks().matcher(ReplyFormat(), None, pattern, len(writer.pieces), "regex")
    for matcher in (*map(writer.matcher, endless), by_regex):
        assert 0 < matcher.allowed().sum() < 9


@pytest.fixture
def compiles(monkeypatch):
    counted, compile_schemas = [], masks.compile_schemas
    monkeypatch.setattr(masks, "compile_schemas", lambda *given: counted.append(given) or compile_schemas(*given))
    return counted


def test_a_schema_is_compiled_once_while_it_is_among_the_latest(writer, compiles):
    with ThreadPoolExecutor(4) as pool:
        first, second, *_ = pool.map(lambda _: writer.matcher({"const": "once"}), range(8))
    start = first.allowed()
    first.accept(int(start.argmax()))
    assert len(compiles) == 1 and np.array_equal(second.allowed(), start)
    for number in range(grammar_cache.MAX_GRAMMARS):
        writer.matcher({"const": f"other {number}"})
    writer.matcher({"const": "once"})
    assert len(compiles) == grammar_cache.MAX_GRAMMARS + 2


def test_a_reply_that_fails_leaves_the_others_whole(writer):
    schema = {"enum": ["left", "right"]}
    failing = writer.matcher(schema)
    with pytest.raises(InferError):
        failing.accept(int(failing.allowed().argmin()))
    assert writer.takes_value(schema, "left")


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (dict[enum.IntEnum("Level", "LOW HIGH"), bool], {"2": True}, {"3": True}),
        (zoneinfo.ZoneInfo, "UTC", "Mars/Gale"),
    ],
)
def test_number_keys_and_time_zones_are_written_as_pydantic_reads_them(writer, kind, good, bad):
    adapter = pydantic.TypeAdapter(kind)
    schema = adapter.json_schema()
    assert writer.takes_value(schema, good) and not writer.takes_value(schema, bad)
    for text in (json.dumps(good), *writer.samples(schema)):
        adapter.validate_json(text)


@pytest.mark.parametrize(
    ("format", "pattern", "good", "bad"),
    [("base64url", r"^[\w-]*$", "aGk", "aGkhe"), ("duration", r"^P[\dA-Z.]+$", "PT1.5S", "P1S")],
)
def test_a_pattern_chooses_among_a_formats_dialects(writer, format, pattern, good, bad):
    schema = TEXT | {"format": format, "pattern": pattern}
    assert writer.takes_value(schema, good) and not writer.takes_value(schema, bad)
