"""Runs a chat template in Jinja's sandbox, with the functions and filters that transformers gives it."""

from __future__ import annotations

import functools
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Environment, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from infer.checkpoints.base import clipped
from infer.errors import InferError
from infer.text.template_budget import OverBudget, TemplateBudget

MAX_CHARACTERS = 1 << 19
MAX_WORDS = 1 << 17
"""Words are the tokens of Jinja's lexer. The time that compiling takes goes by their number."""

_UNBOUNDED = frozenset(
    ("encode", "expandtabs", "to_bytes", "translate", "striptags", "pprint", "urlize", "wordwrap", "fromkeys")
)
"""Methods and filters whose cost is hard to foresee, and that a chat has no use for."""
_ADVICE = "Use raw completion (--raw), or another copy of the model."


class Template:
    """A compiled chat template. It is code from a stranger, so anything that it raises is reported as its fault."""

    def __init__(self, source: str, model: Path) -> None:
        self._name = f"the chat template of {model}"
        self._sandbox = _Sandbox()
        try:
            if len(source) > MAX_WORDS and (len(source) > MAX_CHARACTERS or self._sandbox.words_in(source) > MAX_WORDS):
                raise OverBudget(f"it passes the limit of {MAX_CHARACTERS:,} characters, or of {MAX_WORDS:,} words")
            with self._sandbox.within(TemplateBudget(source)):  # Jinja works out constants as it compiles.
                tree = _Metering().visit(self._sandbox.parse(source))
                self._template = self._sandbox.from_string(tree.set_environment(self._sandbox))
        except Exception as error:
            raise InferError(f"{self._name} is broken: {clipped(str(error))}. {_ADVICE}") from error

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            with self._sandbox.within(TemplateBudget(dict(variables), len(variables["messages"]))):
                return self._template.render(variables)
        except _Refusal as refusal:
            raise InferError(f"{self._name} refuses these messages: {clipped(str(refusal))}") from None
        except OverBudget as excess:
            raise InferError(f"{self._name} {excess}, and was stopped. {_ADVICE}") from None
        except Exception as error:
            raise InferError(
                f"{self._name} failed on these messages: {clipped(str(error))}. "
                "Check their fields, or use raw completion (--raw)."
            ) from error


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja keeps a template from Python's insides. This also keeps each thread's run within its budget."""

    intercepted_binops = frozenset(("+", "-", "*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _Generation])
        self._run = threading.local()
        filters = {**self.filters, "tojson": self._to_json}
        self.filters = {name: self._metered(name, each) for name, each in filters.items() if name not in _UNBOUNDED}
        self.filters[_Metering.FILTER] = lambda value: self._budget.charged(value)
        self.globals.update(raise_exception=_refuse, strftime_now=_now, namespace=_Namespace)
        del self.globals["lipsum"]

    @contextmanager
    def within(self, budget: TemplateBudget) -> Iterator[None]:
        self._run.budget = budget
        try:
            yield
        finally:
            del self._run.budget

    def words_in(self, source: str) -> int:
        return sum(1 for _ in self.lex(source))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return not (attr in _UNBOUNDED and callable(value)) and super().is_safe_attribute(obj, attr, value)

    def getattr(self, obj: Any, attribute: str) -> Any:
        return self._taken(obj, super().getattr(obj, attribute))

    def getitem(self, obj: Any, argument: Any) -> Any:
        return self._taken(obj, super().getitem(obj, argument))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator != "+":
            self._budget.check_call(operator, left, [right])
        return self._budget.charged(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        name = function.__name__ if isinstance(owner, str) else ""
        if name:
            args = tuple(map(_listed, args))
        # Jinja passes the variables of loops and blocks along in keywords of its own.
        named = (value for key, value in keywords.items() if key not in ("_loop_vars", "_block_vars"))
        self._budget.check_call(name, owner, [*args, *named])
        return self._budget.charged(super().call(context, function, *args, **keywords))

    def call_test(self, *args: Any, **keywords: Any) -> Any:
        return self._budget.charged(super().call_test(*args, **keywords))

    def concat(self, texts: Iterable[str]) -> str:
        return self._budget.charged(self._budget.joined(texts))

    @property
    def _budget(self) -> TemplateBudget:
        budget: TemplateBudget = self._run.budget
        return budget

    def _taken(self, holder: object, value: Any) -> Any:
        """The size of a namespace, or of a loop, says nothing of what it holds."""
        return value if isinstance(holder, dict | list | str) else self._budget.charged(value)

    def _metered(self, name: str, filter: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(filter)
        def metered(*args: Any, **keywords: Any) -> Any:
            budget = self._budget
            start = int(isinstance(args[0], Context | Environment | nodes.EvalContext))
            subject, *rest = args[start:]
            subject = _listed(subject) if name in ("join", "sum", "tojson") else subject
            named = sorted(keywords, key=lambda key: key != "old")  # The cost of `replace` depends on the order.
            budget.check_call(name, subject, [*rest, *map(keywords.get, named)])
            result = filter(*args[:start], subject, *rest, **keywords)
            return map(budget.charged, result) if isinstance(result, Iterator) else budget.charged(result)

        return metered

    def _to_json(
        self,
        value: object,
        ensure_ascii: bool = False,
        indent: int | None = None,
        separators: tuple[str, str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        """Jinja's own filter sorts keys and escapes for HTML, which is not what models were trained on."""
        encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
        return self._budget.joined(encoder.iterencode(value))


class _Metering(NodeTransformer):
    """Charges for the values and the iterations of loops that pass through none of the sandbox's methods."""

    FILTER = "(charged)"

    def generic_visit(self, node: nodes.Node, *args: Any, **keywords: Any) -> nodes.Node:
        match super().generic_visit(node):
            case nodes.Output() | nodes.Concat() as joining:
                joining.nodes = list(map(self._charged, joining.nodes))
            case nodes.For() as loop:
                loop.body.insert(0, nodes.ExprStmt(self._charged(nodes.Const("."))))
                loop.test = loop.test and self._charged(loop.test)
        is_sliced = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        is_built = isinstance(node, nodes.List | nodes.Dict | nodes.Tuple) and getattr(node, "ctx", "load") == "load"
        is_costly = isinstance(node, nodes.Concat) or _searches(node)
        return self._charged(node) if is_sliced or is_built or is_costly else node

    def _charged(self, node: nodes.Node) -> nodes.Expr:
        return nodes.Filter(node, self.FILTER, [], [], None, None, lineno=node.lineno or 1)


def _searches(node: nodes.Node) -> bool:
    """Whether it is a comparison or a test that may go through a large value."""
    if isinstance(node, nodes.Compare):
        return any(each.op in ("in", "notin") or not isinstance(each.expr, nodes.Const) for each in node.ops)
    return isinstance(node, nodes.Test) and bool(node.args)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        """It can change after it has been measured, so it prints nothing of what it holds."""
        return "<Namespace>"


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders what it encloses."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Refusal(Exception):
    """The template's own complaint about a conversation."""


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


def _now(format: str) -> str:
    return datetime.now().strftime(format)


def _listed(value: Any) -> Any:
    """An iterator becomes a list, so that it can be measured."""
    return list(value) if isinstance(value, Iterator) else value
