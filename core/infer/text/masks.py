"""Follows a grammar through llguidance, and tells which tokens may come next."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from infer.errors import InferError, UsageError
from infer.text.grammar import grammar_for
from infer.text.splitting import Form, Splitter
from infer.text.strict import StrictCalls, overruns
from infer.text.vocabulary import Vocabulary


class Masks:
    """One for a model. Control tokens match no text, and unused rows have no bytes, so neither is ever allowed."""

    def __init__(self, vocabulary: Vocabulary, ends: Set[int]) -> None:
        self._vocabulary, self._speller = vocabulary, _Speller(vocabulary, ends)
        self._tokenizer = LLTokenizer(TokenizerWrapper(self._speller), eos_token=sorted(ends))
        self._overruns: dict[str, dict[str, list[int]]] = {}

    def matcher(
        self, form: Form, schema: Mapping[str, Any] | None, regex: str | None, vocab: int, name: str
    ) -> Matcher:
        """`vocab` is the model's number of logits, and `name` is what the user calls the constraint."""
        ids = {marker: self._vocabulary.id_of(marker) for marker in form.markers}
        controls = {marker: id for marker, id in ids.items() if id is not None and id in self._vocabulary.special_ids}
        if form.thinking:  # An answer that cannot even begin should not come to light after the reasoning.
            self._started(grammar_for(replace(form, thinking=None), schema, regex, controls), name)
        return Matcher(self._started(grammar_for(form, schema, regex, controls), name), vocab, name)

    def strict_calls(self, form: Form, splitter: Splitter, vocab: int) -> StrictCalls:
        """The arguments of a tool that is not strict may be any object."""
        schemas = {name: {"type": "object"} for name in form.tools.schemas} | dict(form.tools.strict)
        tools, calling = replace(form.tools, schemas=schemas), replace(form.calling, opening="")
        opened = replace(form, thinking=None, tools=tools, calling=calling)
        matcher = self.matcher(opened, None, None, vocab, "the schema of a strict tool")
        if (opening := form.calling.opening) not in self._overruns:
            self._overruns[opening] = overruns(opening, self._speller.tokens)
        return StrictCalls(matcher, splitter, self._overruns[opening], vocab)

    def _started(self, lark: str, name: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some faults only show here.
        if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
            raise UsageError(f"{name} cannot be enforced: {_reason(problems[0])}. Change that part, or leave it out.")
        return matcher


class Matcher:
    """The constraint of one reply."""

    def __init__(self, matcher: LLMatcher, vocab: int, name: str) -> None:
        self._matcher, self._vocab, self._name = matcher, vocab, name

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocab, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def reset(self) -> None:
        self._matcher.reset()

    def _check(self) -> None:
        """A matcher that has failed allows the end, which would pass half an answer off as whole."""
        if self._matcher.is_error():
            raise InferError(
                f"{self._name} could not be enforced to the end: {_reason(self._matcher.get_error())}. Simplify it."
            )


class _Speller:
    """A vocabulary as llguidance asks for it. It is called to tokenise text that the grammar leaves no choice in."""

    def __init__(self, vocabulary: Vocabulary, ends: Set[int]) -> None:
        self._vocabulary, self._controls = vocabulary, vocabulary.special_ids | ends
        self.tokens, self.special_token_ids = vocabulary.all_bytes(), sorted(self._controls)
        self.eos_token_id, self.bos_token_id = min(ends), None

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


def _reason(error: str) -> str:
    """llguidance's message on one line, without its pointers into our grammar."""
    if error.startswith("NoExtension"):
        return "no text that this model can write fits it"
    if found := re.search(r"^error: (.*)", error, re.MULTILINE):
        return found[1]
    return re.sub(r"^at \d+\(\d+\): |\. Enable .*", "", error.partition("\n")[0])[:300].rstrip(".")
