"""From the texts of an embedding model, or a reranker's query and documents, to token ids that fit the model."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from infer.engine.prefix_cache import common_length
from infer.errors import PromptTooLong, UsageError
from infer.model.pooling_settings import PoolingSettings
from infer.model.prompts import Prompts
from infer.text.long_texts import shortened
from infer.text.pairs import PairTemplate

_MAX_PROMPT_CHARACTERS = 1 << 16
"""A prompt is encoded again with each text, and white space may cost time and give no tokens."""


@dataclass(frozen=True)
class PoolingRequest:
    """Texts to embed, or with a `query`, documents to score. It is plain data, and can go to another process."""

    texts: Sequence[str | Sequence[int]]
    names: Sequence[str]
    """What errors call each text."""
    query: str | None = None
    truncate: bool = False
    max_tokens: int | None = None
    """A limit for each whole input, where that is below the model's."""
    max_document_tokens: int | None = None
    """Each document is first cut to so many tokens."""
    prompt_name: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True


@dataclass(frozen=True)
class PoolingInput:
    """One sequence of a request, as the model runs it."""

    ids: list[int]
    second_text: int | None = None
    """In a pair, the position from which tokens have the type 1."""
    first_pooled: int = 0
    """The first position that the pooling takes in."""


_Encode = Callable[[str | Sequence[int], str], PoolingInput]
"""Takes a text, and what errors call it."""


class InputEncoder:
    """Encodes one request, as sentence-transformers does, but that it cuts no text unless it is asked to."""

    def __init__(
        self, request: PoolingRequest, prompts: Prompts, settings: PoolingSettings, template: PairTemplate | None
    ) -> None:
        if type(request.truncate) is not bool:
            raise UsageError(f"truncate cannot be {request.truncate!r:.80}: it should be True or False.")
        self._request = request
        self._prompts = prompts
        self._settings = settings
        self._template = template
        self._limit = min(filter(None, (prompts.context, settings.max_seq_length, request.max_tokens)))
        self._prompt = settings.prompt(request.prompt_name, request.prompt)
        if len(self._prompt) > _MAX_PROMPT_CHARACTERS:
            raise UsageError(f"the prompt has over {_MAX_PROMPT_CHARACTERS:,} characters. Shorten it.")

    def inputs(self) -> Iterator[PoolingInput]:
        query = self._request.query
        encode: _Encode = self._single
        if query is not None:
            encode = self._templated(query) if self._template else self._framed(query)
        for text, name in zip(self._request.texts, self._request.names, strict=True):
            found = encode(text, name)
            if not found.ids:
                raise UsageError(f"{name} has no tokens. Leave it out.")
            self._prompts.checked(found.ids, name)
            yield found

    def _single(self, text: str | Sequence[int], name: str) -> PoolingInput:
        if not isinstance(text, str):
            return self._given_ids(text, name)
        if self._settings.takes_messages:
            return self._fitted(self._chat_ids(self._bounded(text, name)), self._chat_ending, name)
        tokenizer = self._prompts.tokenizer
        prefix, suffix = tokenizer.frame if self._request.add_special_tokens else ([], [])
        ids = self._encoded(self._prompt + text, name, parse_special=True)
        if ids[: len(prefix)] == prefix:  # A text that starts with BOS gets no second one.
            ids = ids[len(prefix) :]
        self._check_length(len(prefix) + len(ids) + len(suffix), name)
        ids = prefix + self._cut(ids, self._room_beside(len(prefix) + len(suffix))) + suffix
        if self._settings.include_prompt or not self._prompt:
            return PoolingInput(ids)
        prompt_tokens = len(prefix) + len(self._encoded(self._prompt, "the prompt", parse_special=True))
        return PoolingInput(ids, first_pooled=min(prompt_tokens, len(ids) - 1))

    def _chat_ids(self, text: str) -> list[int]:
        system = [{"role": "system", "content": self._prompt}] if self._prompt else []
        messages = [*system, {"role": "user", "content": text}]
        return self._prompts.tokenizer.encode_chat(messages, **self._settings.template_variables)

    @cached_property
    def _chat_ending(self) -> list[int]:
        """What the chat template writes after a text, which is all that the ends of two chats have in common."""
        one, other = (self._chat_ids(text) for text in ("0", "1"))
        shared = common_length(np.array(one[::-1]), np.array(other[::-1]))
        return one[len(one) - shared :]

    def _given_ids(self, given: Sequence[int], name: str) -> PoolingInput:
        """Ids get no prompt and no special tokens, and may fill the context. A cut spares the special ones."""
        if self._request.prompt or self._request.prompt_name:
            raise UsageError(f"{name} is token ids, before which no prompt can be put. Give it as text.")
        ids = replace(self._prompts, context=sys.maxsize).checked(given, name)
        if not self._request.truncate or len(ids) <= self._limit:
            return PoolingInput(ids)
        prefix, suffix = self._prompts.tokenizer.frame
        prefix = prefix if ids[: len(prefix)] == prefix else []
        suffix = suffix if ids[len(ids) - len(suffix) :] == suffix else []
        room = self._room_beside(len(prefix) + len(suffix))
        return PoolingInput(prefix + self._cut(ids[len(prefix) : len(ids) - len(suffix)], room) + suffix)

    def _framed(self, query: str) -> _Encode:
        """For a cross-encoder, which takes the two texts between its special tokens."""
        frame = self._prompts.tokenizer.pair_frame
        query_ids = self._encoded(self._prompt + query, "the query")

        def encode(document: str | Sequence[int], name: str) -> PoolingInput:
            document_ids = self._document_ids(_text(document, name), name)
            self._check_length(frame.size + len(query_ids) + len(document_ids), f"the query with {name}")
            lengths = longest_first(len(query_ids), len(document_ids), self._room_beside(frame.size))
            first = [*frame.before, *self._cut(query_ids, lengths[0]), *frame.between]
            second = [*self._cut(document_ids, lengths[1]), *frame.after]
            return PoolingInput(first + second, len(first) if frame.has_types else None)

        return encode

    def _templated(self, query: str) -> _Encode:
        """For a language model, which takes the two texts in a template."""
        assert self._template
        tokenizer = self._prompts.tokenizer
        template = self._template.instructed if self._prompt else self._template.text
        if template is None:
            raise UsageError("this reranker's template has no place for a prompt. Leave it out.")
        values = {"instruction": self._bounded(self._prompt, "the prompt"), "query": self._bounded(query, "the query")}
        after_texts = min(template.rpartition("{query}")[2], template.rpartition("{document}")[2], key=len)
        ending = tokenizer.encode(after_texts)

        def encode(document: str | Sequence[int], name: str) -> PoolingInput:
            text = _text(document, name)
            if self._request.max_document_tokens:
                text = tokenizer.decode(self._document_ids(text, name))
            ids = tokenizer.encode_filled(template, values | {"document": self._bounded(text, name)})
            return self._fitted(ids, ending, f"the query with {name}")

        return encode

    def _fitted(self, ids: list[int], ending: list[int], name: str) -> PoolingInput:
        """A filled template. A cut spares its `ending`, since the model's result is that of the last token."""
        self._check_length(len(ids), name)
        if len(ids) <= self._limit:
            return PoolingInput(ids)
        return PoolingInput(self._cut(ids, self._limit)[: self._room_beside(len(ending))] + ending)

    def _document_ids(self, text: str, name: str) -> list[int]:
        most = self._request.max_document_tokens
        return self._cut(self._encoded(text, name, may_cut=True), most) if most else self._encoded(text, name)

    def _encoded(self, text: str, name: str, *, parse_special: bool = False, may_cut: bool = False) -> list[int]:
        bounded = self._bounded(text, name, may_cut=may_cut)
        return self._prompts.tokenizer.encode(bounded, parse_special=parse_special)

    def _bounded(self, text: str, name: str, *, may_cut: bool = False) -> str:
        """The text as it is to be encoded. Of one that is far too long, that is only a part that is still too long."""
        tokenizer = self._prompts.tokenizer
        if self._must_lower:
            text = text.replace("Σ", "σ").lower()  # A tokenizer goes letter by letter, and so writes no final sigma.
        if self._request.truncate or may_cut:
            return shortened(tokenizer, text, self._limit, self._settings.truncation_side)
        tokenizer.refuse_far_too_long(text, self._prompts.context, name)
        return text

    @cached_property
    def _must_lower(self) -> bool:
        """A tokenizer that makes text lower case is left to do so, since it spares the names of special tokens."""
        encode = self._prompts.tokenizer.encode
        return self._settings.do_lower_case and encode("A") != encode("a")

    def _cut(self, ids: list[int], length: int) -> list[int]:
        return ids[max(len(ids) - length, 0) :] if self._settings.truncation_side == "left" else ids[:length]

    def _room_beside(self, fixed: int) -> int:
        if self._limit < fixed:
            raise UsageError(f"the limit of {self._limit} tokens is below the {fixed} that every input has. Raise it.")
        return self._limit - fixed

    def _check_length(self, tokens: int, name: str) -> None:
        if tokens <= self._limit or self._request.truncate:
            return
        if self._limit == self._prompts.context:
            problem = f"the context holds {self._limit}. Shorten it, or have it cut with truncate."
        else:
            problem = (
                f"the model is meant for {self._limit} (max_seq_length). "
                "Shorten it, have it cut with truncate, or load the model with a larger context."
            )
        raise PromptTooLong(f"{name} has {tokens} tokens, and {problem}", tokens, self._limit)


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths of two texts once the longer has been cut until both fit. It keeps an odd token that is left over."""
    if first > second:
        second, first = longest_first(second, first, room)
        return first, second
    kept = min(first, room // 2)
    return kept, min(second, room - kept)


def _text(document: object, name: str) -> str:
    if not isinstance(document, str):
        raise UsageError(f"{name} is {document!r:.80}, which is not text. Give a string.")
    return document
