"""Follows a grammar through llguidance, and tells which tokens may come next."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from infer.errors import InferError, UsageError
from infer.text.grammar import grammar_for, schemas_of
from infer.text.grammar_cache import MAX_TOKENS, Compiled, GrammarCache
from infer.text.reply_parser import ReplyFormat
from infer.text.reply_parts import Parser
from infer.text.schemas.bytewise import FIRST_CONTROL, PROBE, byte_tokenizer, new_matcher, reason_for
from infer.text.schemas.compiler import compile_schemas
from infer.text.schemas.distinct import DistinctItems, TokenIndex
from infer.text.schemas.limits import SchemaError, check_size
from infer.text.vocabulary import Vocabulary


class GrammarCompiler:
    """Compiles constraints against one model's vocabulary. No text matches a control token or an unused row."""

    def __init__(self, vocabulary: Vocabulary, ends: Set[int]) -> None:
        self._vocabulary = vocabulary
        self._adapter = _TokenizerAdapter(vocabulary, ends)
        self._tokenizer = LLTokenizer(TokenizerWrapper(self._adapter), eos_token=sorted(ends))
        self._byte_tokenizer = byte_tokenizer()
        self._cache = GrammarCache()
        self._overruns: dict[str, dict[str, list[int]]] = {}

    def matcher(
        self, form: ReplyFormat, schema: Mapping[str, Any] | None, regex: str | None, vocab: int, name: str
    ) -> Matcher:
        """`vocab` is the model's number of logits, and `name` is what the user calls the constraint."""
        ids = {marker: self._vocabulary.id_of(marker) for marker in form.markers}
        controls = {marker: id for marker, id in ids.items() if id is not None and id in self._vocabulary.special_ids}
        schemas = schemas_of(form, schema)
        compile = functools.partial(self._compile, form, schemas, regex, controls)
        try:
            check_size([*schemas.values(), regex])
            layout = repr(replace(form, tools=replace(form.tools, definitions=None, schemas={})))
            compiled = self._cache.get(json.dumps([layout, [*form.tools.schemas], schemas, regex]), compile)
        except SchemaError as error:
            raise UsageError(f"{name} cannot be enforced: {error}. Change that part, or leave it out.") from None
        bytewise_ids = {id: bytewise_id for bytewise_id, id in enumerate(controls.values(), FIRST_CONTROL)}
        index = self._token_index if compiled.bytewise else None
        return Matcher(compiled, compile, index, bytewise_ids, vocab, name)

    def strict_calls(self, form: ReplyFormat, parser: Parser, vocab: int) -> StrictCalls | Matcher:
        """The arguments of a tool that is not strict may be any object."""
        schemas = {name: {"type": "object"} for name in form.tools.schemas} | dict(form.tools.strict)
        tools = replace(form.tools, schemas=schemas)
        if form.channels:  # A header decides whether a message is a call, so one grammar follows the whole reply.
            return self.matcher(replace(form, tools=tools), None, None, vocab, "the schema of a strict tool")
        after_opening = replace(form, reasoning=None, tools=tools, calling=replace(form.calling, opening=""))
        matcher = self.matcher(after_opening, None, None, vocab, "the schema of a strict tool")
        opening = form.calling.opening
        if opening not in self._overruns:
            self._overruns[opening] = _overruns(opening, self._adapter.tokens)
        return StrictCalls(matcher, parser, self._overruns[opening], vocab)

    def _compile(
        self,
        form: ReplyFormat,
        schemas: Mapping[str, Mapping[str, Any]],
        regex: str | None,
        controls: Mapping[str, int],
    ) -> Compiled:
        rules = compile_schemas(schemas, self._byte_tokenizer)
        if regex is not None and (form.reasoning or form.channels):
            # One that nothing fits should not come to light after the reasoning.
            _checked_matcher(self._tokenizer, grammar_for(ReplyFormat(), rules, regex, controls))
        tokens = _checked_matcher(self._tokenizer, grammar_for(form, rules, regex, controls))
        if not rules.has_sets:
            return Compiled(tokens, None)
        bytewise_controls = {marker: id for id, marker in enumerate(controls, FIRST_CONTROL)}
        bytewise_grammar = grammar_for(form, rules, regex, bytewise_controls, PROBE)
        return Compiled(tokens, _checked_matcher(self._byte_tokenizer, bytewise_grammar))

    @functools.cached_property
    def _token_index(self) -> TokenIndex:
        return TokenIndex(self._adapter.tokens)


def _checked_matcher(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    matcher = new_matcher(tokenizer, lark)
    matcher.compute_bitmask()  # Some faults only show here.
    problems = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
    if problems:
        raise SchemaError(reason_for(problems[0]))
    return matcher


class Matcher:
    """Follows one reply through its grammar, and gives the mask of the tokens that may come next."""

    def __init__(
        self,
        compiled: Compiled,
        compile: Callable[[], Compiled],
        index: TokenIndex | None,
        bytewise_ids: Mapping[int, int],
        vocab: int,
        name: str,
    ) -> None:
        """`compile` makes a grammar that is shared with no other reply. `index` is needed if it has sets."""
        self._compiled = compiled
        self._compile: Callable[[], Compiled] | None = compile
        self._index = index
        self._bytewise_ids = bytewise_ids
        self._vocab = vocab
        self._name = name
        self.reset()

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=self._vocab, bitorder="little").view(np.bool_)
        if self._distinct and not self._error():
            self._distinct.forbid(allowed)
        if self._error():
            self._recover()
            return self.allowed()
        if not allowed.any():
            raise self._failure("a set needs another item, and every one that fits is already in it")
        return allowed

    def accept(self, token: int) -> None:
        self._tokens.append(token)
        self._compiled.tokens_served += 1
        self._consume(token)
        if self._error():
            self._recover()

    def reset(self) -> None:
        self._tokens: list[int] = []
        self._matcher = self._compiled.tokens.deep_copy()
        self._distinct = None
        if self._compiled.bytewise and self._index:
            self._distinct = DistinctItems(self._compiled.bytewise.deep_copy(), self._index, self._bytewise_ids)

    def _consume(self, token: int) -> None:
        if self._matcher.consume_token(token) and self._distinct:
            self._distinct.accept(token)

    def _error(self) -> str:
        return self._matcher.get_error() or (self._distinct.matcher.get_error() if self._distinct else "")

    def _recover(self) -> None:
        """Other replies may have used up the lexer that they share with this one, so it starts again with its own.

        If that fails too, so does the reply: a failed matcher allows the end, which would pass half an answer off
        as complete.
        """
        self._compiled.tokens_served = MAX_TOKENS
        if self._compile:
            self._compiled = self._compile()
            self._compile = None
            tokens = self._tokens
            self.reset()
            self._tokens = tokens
            for token in tokens:
                self._consume(token)
        if self._error():
            raise self._failure(reason_for(self._error()))

    def _failure(self, reason: str) -> InferError:
        return InferError(f"{self._name} could not be enforced to the end: {reason}. Simplify it.")


class _TokenizerAdapter:
    """A vocabulary as llguidance asks for it. It is called to tokenise text that the grammar leaves no choice in."""

    def __init__(self, vocabulary: Vocabulary, ends: Set[int]) -> None:
        self._vocabulary = vocabulary
        self._controls = vocabulary.special_ids | ends
        self.tokens = vocabulary.all_bytes()
        self.special_token_ids = sorted(self._controls)
        self.eos_token_id = min(ends)
        self.bos_token_id = None

    def __call__(self, data: bytes) -> list[int]:
        with suppress(InferError, UnicodeError):
            ids = self._vocabulary.encode_inside(data.decode())
            if b"".join(self.tokens[id] for id in ids) == data and self._controls.isdisjoint(ids):
                return ids
        return self._greedily(data)  # The tokenizer would change the text, as by normalising it.

    def _greedily(self, data: bytes) -> list[int]:
        ids = []
        while size := next((size for size in range(min(len(data), 64), 0, -1) if data[:size] in self._ids), 0):
            ids.append(self._ids[data[:size]])
            data = data[size:]
        return ids

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        return {piece: id for id, piece in enumerate(self.tokens) if id not in self._controls}


@dataclass
class StrictCalls:
    """Leaves reasoning and text free, and holds each call to a grammar from the end of its opening marker."""

    matcher: Matcher
    parser: Parser
    overruns: Mapping[str, list[int]]
    vocab: int
    was_in_call: bool = False

    def allowed(self) -> NDArray[np.bool_] | None:
        if self.parser.is_in_call:
            return self.matcher.allowed()
        banned = [id for start, ids in self.overruns.items() if self.parser.held.endswith(start) for id in ids]
        return np.isin(np.arange(self.vocab), banned, invert=True) if banned else None

    def accept(self, token: int) -> None:
        """It is called before the parser sees the token."""
        if self.parser.is_in_call:
            self.matcher.accept(token)
        elif self.was_in_call:
            self.matcher.reset()
        self.was_in_call = self.parser.is_in_call


def _overruns(marker: str, tokens: Sequence[bytes]) -> dict[str, list[int]]:
    """After each start of a marker, the tokens that finish it and go on, and so would begin a call unchecked."""
    marker_bytes = marker.encode()
    likely = [(id, piece[:-1]) for id, piece in enumerate(tokens) if marker_bytes[-1] in piece[:-1]]
    starts = (marker[:size] for size in range(len(marker)))
    return {start: [id for id, piece in likely if marker_bytes in start.encode() + piece] for start in starts}
