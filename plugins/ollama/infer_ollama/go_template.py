"""Translates one of Ollama's chat templates, which are in Go's `text/template`, into Jinja.

Each of Go's variables, and each value of its dot, becomes an attribute of the namespace `go`. `go_template.jinja`
has what Ollama does around a template: it merges the messages, and runs an older template once for each exchange.
"""

from __future__ import annotations

import ast
import itertools
import re
from dataclasses import dataclass, field
from pathlib import Path

_STRING = r'"(?:[^"\\\n]|\\.)*+"|`[^`]*+`'
_ACTION = re.compile(rf"\{{\{{(?P<left>-\s)?(?:/\*.*?\*/|(?P<code>(?:{_STRING}|[^\"`])*?))(?P<right>\s-)?\}}\}}", re.S)
_TOKEN = re.compile(rf"{_STRING}|:=|[=|,(]|\)(?:\.\w+)*|[\w$.+-]+|\S")
_COMPARISONS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FIXED_FUNCTIONS = {
    ("not", 1): "(not {})",
    ("len", 1): "(({} or [])|length)",
    ("json", 1): "({}|tojson(separators=(',', ':')))",
    ("slice", 2): "{}[{}:]",
    ("slice", 3): "{}[{}:{}]",
    ("toTypeScriptType", 1): "go_typescript({})",
    ("currentDate", 0): "strftime_now('%Y-%m-%d')",
    ("currentDate", 1): "strftime_now('%Y-%m-%d')",
}
_MAX_CHARACTERS = 1 << 16


class Untranslatable(ValueError):
    """A template is not valid, or uses a part of Go's language that has no translation. The message is a clause."""


def to_jinja(source: str) -> str:
    """A Jinja template that gives the prompts which Ollama makes with a Go template."""
    if len(source) > _MAX_CHARACTERS:
        raise Untranslatable(f"it has more than {_MAX_CHARACTERS:,} characters")
    names = {name.lower() for action in _ACTION.finditer(source) for name in _field_names(action["code"] or "")}
    if names.isdisjoint(("messages", "response")):
        source += "{{ .Response }}"
    macros = {"go_whole": _Translator().translate(source)}
    if "messages" not in names:
        macros["go_until_response"] = _Translator(stops_at_response=True).translate(source)
    defined = "".join(f"{{% macro {name}(root) %}}{body}{{% endmacro %}}\n" for name, body in macros.items())
    return defined + Path(__file__).with_suffix(".jinja").read_text("utf-8")


def refusal(message: str) -> str:
    """A Jinja template that refuses every chat with a message."""
    return f"{{{{ raise_exception({_literal(message)}) }}}}"


@dataclass
class _Block:
    """An open `if`, `with` or `range`, or the template itself."""

    dot: str
    closing: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    is_chained: bool = False
    """Whether it is the `if` of an `else if`, whose `end` also closes the block around it."""


class _Translator:
    """One pass over a template, which writes Jinja as it goes."""

    def __init__(self, *, stops_at_response: bool = False) -> None:
        self._stops_at_response = stops_at_response
        self._has_stopped = False
        self._blocks = [_Block("root", variables={"$": "root"})]
        self._slots = (f"go.v{number}" for number in itertools.count())
        self._written = ["{% set go = namespace() %}"]
        self._tokens: list[str] = []

    def translate(self, source: str) -> str:
        position = 0
        trims_next = False
        while True:
            start = source.find("{{", position)
            action = _ACTION.match(source, start) if start >= 0 else None
            if start >= 0 and action is None:
                raise Untranslatable("one of its actions is not closed")
            text = source[position : start if action else None]
            text = text.lstrip(" \t\r\n") if trims_next else text
            text = text.rstrip(" \t\r\n") if action and action["left"] else text
            if text:
                self._output(_literal(text))
            if action is None:
                break
            if action["code"] is not None:
                self._action(action["code"])
            position = action.end()
            trims_next = bool(action["right"])
        if len(self._blocks) > 1:
            raise Untranslatable("it lacks an {{ end }}")
        return "".join(self._written)

    def _action(self, code: str) -> None:
        self._tokens = _TOKEN.findall(code)
        keyword = self._take("if", "with", "range", "else", "end", "break", "continue")
        try:
            if keyword in ("if", "with"):
                self._open_condition(keyword)
            elif keyword == "range":
                self._open_range()
            elif keyword in ("else", "end"):
                self._else_or_end(keyword)
            elif keyword:
                self._statement(keyword)
            else:
                self._print_or_assign()
                self._has_stopped |= self._stops_at_response and ".Response" in _TOKEN.findall(code)
        except (IndexError, RecursionError):
            raise Untranslatable(f"its action {code.strip()!r:.80} is incomplete") from None
        if self._tokens:
            raise Untranslatable(f"its action {code.strip()!r:.80} is not understood")

    def _print_or_assign(self) -> None:
        if self._tokens[1:2] in ([":="], ["="]):
            self._assigned()
        else:
            self._output(f"go_text({self._pipeline()})")

    def _open_condition(self, keyword: str, *, is_chained: bool = False) -> None:
        block = _Block(self._blocks[-1].dot, "endif", is_chained=is_chained)
        self._blocks.append(block)
        value = self._assigned() if self._tokens[1:2] in ([":="], ["="]) else self._pipeline()
        if keyword == "with":
            value = block.dot = self._stored(value)
        self._statement(f"if {value}")

    def _open_range(self) -> None:
        names = []
        if ":=" in self._tokens:
            *names, _ = self._tokens[: self._tokens.index(":=") + 1]
            del self._tokens[: len(names) + 1]
        items = self._stored(self._pipeline())
        pairs = f"{items}|dictsort(true) if {items} is mapping else {items} or []"
        self._statement(f"for item in ({pairs})")
        key = self._stored(f"item[0] if {items} is mapping else loop.index0")
        element = self._stored(f"item[1] if {items} is mapping else item")
        declared = [name for name in names if name != ","]
        self._blocks.append(_Block(element, "endfor", dict(zip(reversed(declared), (element, key), strict=False))))

    def _else_or_end(self, keyword: str) -> None:
        if len(self._blocks) == 1:
            raise Untranslatable(f"it has an {{{{ {keyword} }}}} too many")
        if keyword == "else":
            self._blocks[-1].dot = self._blocks[-2].dot
            self._statement("else")
            chained = self._take("if", "with")
            if chained:
                self._open_condition(chained, is_chained=True)
            return
        block = self._blocks.pop()
        self._statement(block.closing)
        if block.is_chained:
            self._else_or_end("end")

    def _assigned(self) -> str:
        """Translate `$name := value` or `$name = value`, and return where the variable is kept."""
        name = self._tokens.pop(0)
        if self._tokens.pop(0) == ":=":
            slot = self._blocks[-1].variables[name] = self._stored(self._pipeline())
            return slot
        return self._stored(self._pipeline(), self._variable(name))

    def _pipeline(self) -> str:
        value = self._command([])
        while self._take("|"):
            value = self._command([value])
        return value

    def _command(self, piped: list[str]) -> str:
        """A value, or a function with its arguments. What is piped in is the last of them."""
        name = self._tokens[0]
        if not name.isidentifier() or name in ("true", "false", "nil"):
            if piped:
                raise Untranslatable(f"it pipes a value into {name:.80}")
            return self._operand()
        del self._tokens[0]
        arguments = []
        while self._tokens and self._tokens[0] != "|" and not self._tokens[0].startswith(")"):
            arguments.append(self._operand())
        return _call(name, arguments + piped)

    def _operand(self) -> str:
        token = self._tokens.pop(0)
        if token == "(":
            value = self._pipeline()
            return f"({value}){_fields(self._tokens.pop(0).removeprefix(')'))}"
        if token.startswith("."):
            return self._blocks[-1].dot + _fields(token)
        if token.startswith("$"):
            name, dot, path = token.partition(".")
            return self._variable(name) + _fields(dot + path)
        if token.startswith(('"', "`")) and len(token) > 1:
            return _literal(_string_value(token))
        if re.fullmatch(r"-?(0|[1-9]\d{0,17})|true|false|nil", token):
            return "none" if token == "nil" else f"({token})"
        if token.isidentifier():
            return _call(token, [])
        raise Untranslatable(f"it has the value {token!r:.80}")

    def _variable(self, name: str) -> str:
        for block in reversed(self._blocks):
            if name in block.variables:
                return block.variables[name]
        raise Untranslatable(f"it does not declare {name:.80}")

    def _take(self, *tokens: str) -> str | None:
        return self._tokens.pop(0) if self._tokens and self._tokens[0] in tokens else None

    def _stored(self, value: str, slot: str | None = None) -> str:
        slot = slot or next(self._slots)
        self._statement(f"set {slot} = {value}")
        return slot

    def _statement(self, code: str) -> None:
        self._written.append(f"{{% {code} %}}")

    def _output(self, value: str) -> None:
        if not self._has_stopped:
            self._written.append(f"{{{{ {value} }}}}")


def _call(name: str, arguments: list[str]) -> str:
    """A function that has no translation refuses only the chats that come to it."""
    count = len(arguments)
    if name in ("define", "template", "block"):
        raise Untranslatable(f"it uses {{{{ {name} }}}}")
    if name in ("and", "or") and count:
        return f"({f' {name} '.join(arguments)})"
    if name == "eq" and count > 1:
        return f"({arguments[0]} in [{', '.join(arguments[1:])}])"
    if name in _COMPARISONS and count == 2:
        return f"({arguments[0]} {_COMPARISONS[name]} {arguments[1]})"
    if name == "index" and count:
        return arguments[0] + "".join(f"[{key}]" for key in arguments[1:])
    if (name, count) in _FIXED_FUNCTIONS:
        return _FIXED_FUNCTIONS[name, count].format(*arguments)
    problem = f"Ollama's template calls {name:.80}, which infer cannot translate. Give one with --chat-template."
    return f"raise_exception({_literal(problem)})"


def _fields(path: str) -> str:
    """`.Function.Name` as Jinja's look-ups, in the keys of OpenAI's messages and tools."""
    keys = (re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower() for name in path.split(".") if name)
    return "".join(f"[{_literal('anyOf' if key == 'any_of' else key)}]" for key in keys)


def _field_names(code: str) -> list[str]:
    return [name for token in _TOKEN.findall(code) if token[0] in ".$" for name in token.split(".")]


def _string_value(token: str) -> str:
    if token.startswith("`"):
        return token[1:-1].replace("\r", "")
    if not re.fullmatch(r'([^\\]|\\[abfnrtv\\"]|\\u[0-9a-fA-F]{4}|\\x[0-7][0-9a-fA-F])*', token):
        raise Untranslatable(f"its text {token:.80} has an escape that is not understood")
    return str(ast.literal_eval(token))


def _literal(text: str) -> str:
    """Double quotes stay as they are, since a template's dialect is recognised by the JSON in its source."""
    escaped = text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n").replace("\r", "\\r")
    return f"'{escaped}'"
