"""The tokenizer as users see it."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from infer.defaults import Defaults
from infer.errors import InferError, PromptTooLong, UsageError
from infer.forking import ForkSafeLock
from infer.text.chat import ChatTemplates, RenderedChat
from infer.text.dialect_choice import TemplateDialects
from infer.text.end_of_turn import text_after_reply
from infer.text.infill import InfillFormat
from infer.text.marker_escaping import MarkerEscaper
from infer.text.messages import Message, certain_text
from infer.text.pairs import PairFrame
from infer.text.stream import StreamDecoder
from infer.text.unicode import well_formed
from infer.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from infer.text.masks import GrammarCompiler

_PROMPT_END = 256
"""How many characters of a prompt's end are kept: enough for a marker and the white space after it."""
_SLICE = 1 << 16
_TOKENS_OF_A_CUT = 16
"""A bound on the tokens that a cut through a word or a marker adds."""


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation, ready to be answered."""

    ids: list[int]
    history: int
    """How many of the ids a next turn will start with, whatever the template does to this reply."""
    end: str
    """The template's last words."""
    prefill: str
    """The start of the reply that follows them, where the caller gives it."""


class Tokenizer:
    """Converts between a model's token ids and text or chats. It is safe to call from several threads."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        templates: ChatTemplates,
        *,
        bos_id: int | None,
        prefix: list[int],
        suffix: list[int],
        declared_ends: list[int],
        pair_frame: PairFrame | None,
        infill_ids: Mapping[str, int] | None = None,
    ) -> None:
        """`prefix` and `suffix` are the ids that the model wants around a text: usually BOS, or nothing.

        `infill_ids` are the tokens for fill-in-the-middle that the model's file declares, by their roles.
        """
        self._vocabulary = vocabulary
        self._templates = templates
        self._prefix = prefix
        self._suffix = suffix
        self._declared_ends = declared_ends
        self.bos_id = bos_id
        self._pair_frame = pair_frame
        self._infill_ids = infill_ids or {}
        self._escaper = MarkerEscaper(vocabulary, templates.sources, templates.known_markers)
        self._masks: GrammarCompiler | None = None
        self._lock = ForkSafeLock()
        self._defaults = Defaults()

    def with_defaults(self, defaults: Defaults, chat_template: str | None = None) -> Tokenizer:
        """A tokenizer whose chats get the default system text and thinking, and go through any given template."""
        chat_template = chat_template or (None if self.has_chat_template else defaults.template)
        changed = Tokenizer(
            self._vocabulary,
            self._templates.replaced_by(chat_template) if chat_template else self._templates,
            bos_id=self.bos_id,
            prefix=self._prefix,
            suffix=self._suffix,
            declared_ends=self._declared_ends,
            pair_frame=self._pair_frame,
            infill_ids=self._infill_ids,
        )
        changed._defaults = defaults
        return changed

    @property
    def vocab_size(self) -> int:
        """The number of ids, with the unused rows that pad the model's embedding table."""
        return self._vocabulary.size

    @functools.cached_property
    def end_ids(self) -> frozenset[int]:
        """The ids that end a reply: those that the model's files declare, and those of its template and dialect."""
        ends = frozenset(self._declared_ends + self._end_of_turn())
        try:
            dialects = self.dialect()
        except InferError:
            return ends
        return (ends | self._ids_of(dialects.end_tokens)) - self._ids_of(dialects.inner_tokens)

    @property
    def has_chat_template(self) -> bool:
        return self._templates.has_any

    @property
    def chat_template(self) -> str:
        """The Jinja text of the template for a chat without tools. It raises if the model has none."""
        return self._templates.chosen(has_tools=False).source

    @property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that `add_special_tokens` puts before a text, and those after it."""
        return list(self._prefix), list(self._suffix)

    @property
    def pair_frame(self) -> PairFrame:
        """The ids that go around the two texts of a pair, as a cross-encoder takes one."""
        if self._pair_frame is None:
            raise InferError(
                f"the tokenizer of {self._vocabulary.source} lays out a pair of texts in a way that is not supported "
                "(post_processor). Use another model."
            )
        return self._pair_frame

    @property
    def can_infill(self) -> bool:
        """Whether it has the tokens for fill-in-the-middle, which the option `suffix` needs."""
        return self._infill_format is not None

    def infill_format(self) -> InfillFormat:
        """How the model is asked to fill in the middle. One that has no tokens for that is refused."""
        if self._infill_format is None:
            raise UsageError(
                f"a suffix needs tokens for fill-in-the-middle, and {self._vocabulary.source.name} has none. "
                "Use a model for code, such as Qwen2.5-Coder."
            )
        return self._infill_format

    def encode(self, text: str, add_special_tokens: bool = False, parse_special: bool = True) -> list[int]:
        """The ids of a text.

        `add_special_tokens` adds BOS and EOS if the model wants them, but no BOS to a text that starts with one.
        Without `parse_special`, the name of a control token is text like any other.
        """
        ids = self._vocabulary.encode(text, parse_special=parse_special)
        return self._with_prefix(ids) + self._suffix if add_special_tokens else ids

    def encode_filled(self, template: str, values: Mapping[str, str]) -> list[int]:
        """The ids of a template with each `{name}` replaced by its value, in which the name of a marker stays text."""
        escaped = {name: self._escaper.escape(value) for name, value in values.items()}
        return self._escaper.encode(re.sub(r"\{(\w+)\}", lambda slot: escaped.get(slot[1], slot[0]), template))

    def decode(self, ids: Iterable[int], skip_special: bool = False) -> str:
        """The text of the ids. Bytes that are not valid UTF-8 become U+FFFD, and unused ids give nothing."""
        try:
            tokens = iter(ids)
        except TypeError:
            raise UsageError(f"cannot decode {ids!r}. Pass a list of token ids.") from None
        decoder = StreamDecoder(self._vocabulary, (), self._vocabulary.special_ids if skip_special else frozenset())
        return "".join(map(decoder.push, tokens)) + decoder.flush()

    def decoder(self, prompt_ids: Sequence[int] = (), keep: Iterable[str] = (), exact: bool = False) -> StreamDecoder:
        """A decoder for the tokens that follow a prompt. It leaves out control tokens, but for those to `keep`.

        An `exact` one gives just the tokens' own bytes, which is what a constraint sees.
        """
        skipped = self._vocabulary.special_ids.difference(map(self._vocabulary.id_of, keep))
        return StreamDecoder(self._vocabulary, () if exact else prompt_ids, skipped, started=exact)

    def token_bytes(self, id: int) -> bytes:
        """What a token adds to a text, which may be part of a character. A control token gives its name."""
        return self._vocabulary.piece(self._vocabulary.checked(id)).continuing

    def dialect(self, *, has_tools: bool = False) -> TemplateDialects:
        """How the chat template marks reasoning and tool calls."""
        return self._templates.chosen(has_tools).dialects

    def warn_of_unknown_calls(self) -> None:
        """Logs, once, if the chat template has a notation for tool calls that no dialect reads."""
        self._templates.chosen(has_tools=True).warn_of_unknown_calls()

    def masks(self) -> GrammarCompiler:
        """The vocabulary as constraints need it. That takes a moment, the first time."""
        from infer.text.masks import GrammarCompiler

        with self._lock:
            self._masks = self._masks or GrammarCompiler(self._vocabulary, self.end_ids)
            return self._masks

    def render_chat(self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **variables: Any) -> str:
        """OpenAI-style messages through the chat template, which also sees `variables` such as `tools`."""
        return self._escaper.unescape(self._render(messages, add_generation_prompt, variables).text)

    def encode_chat(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **variables: Any
    ) -> list[int]:
        """The ids of `render_chat`. The name of a marker token stays text, unless the template itself wrote it.

        A model that wants BOS gets one, whether or not its template writes it.
        """
        return self._with_prefix(self._escaper.encode(self._render(messages, add_generation_prompt, variables).text))

    def chat_prompt(self, messages: Sequence[Message], variables: Mapping[str, Any], most_tokens: int) -> ChatPrompt:
        """As `encode_chat`, with what a generation needs besides. It raises as `refuse_far_too_long` does."""
        text = certain_text(messages)
        self.refuse_far_too_long(text, most_tokens)
        if isinstance(messages, list) and len(messages) > most_tokens:  # Each takes a token at least.
            raise PromptTooLong.of(
                "the prompt", len(messages) + self.count_roughly(text), most_tokens, is_estimate=True
            )
        rendered = self._render(messages, True, variables)
        text = rendered.text
        self.refuse_far_too_long(self._escaper.unescape(text), most_tokens)
        ids = self._with_prefix(self._escaper.encode(text))
        reply_start = self._escaper.encode(rendered.opening + rendered.prefill)
        end = text[: len(text) - len(rendered.prefill)][-_PROMPT_END:]
        return ChatPrompt(ids, max(len(ids) - len(reply_start), 0), end, rendered.prefill)

    def refuse_far_too_long(self, text: str, most_tokens: int, name: str = "the prompt") -> None:
        """Raises `PromptTooLong` for a text that surely has more tokens, at a cost that goes by that number.

        Encoding takes over a hundred bytes for each character, so a long text is first counted in slices.
        """
        if len(text) <= 4 * max(most_tokens, _SLICE):
            return
        tokens = characters = 0
        for piece in _slices(text):
            tokens += max(len(self.encode(piece)) - _TOKENS_OF_A_CUT, 0)
            characters += len(piece)
            if tokens > most_tokens:
                raise PromptTooLong.of(name, tokens * len(text) // characters, most_tokens, is_estimate=True)

    def count_roughly(self, text: str) -> int:
        """How many tokens a text has, within a few for each slice, in little memory."""
        return sum(len(self.encode(piece)) for piece in _slices(text))

    def control_tokens_in(self, texts: Iterable[str]) -> dict[str, int]:
        """The id of each control token that one of the texts names."""
        named = (id for text in texts for id in self.encode(well_formed(text)) if id in self._vocabulary.special_ids)
        return {self.token_bytes(id).decode(errors="replace"): id for id in named}

    @functools.cached_property
    def _infill_format(self) -> InfillFormat | None:
        return InfillFormat.find(self._vocabulary, self._infill_ids, self._prefix, self.end_ids)

    def _render(
        self, messages: Sequence[Message], add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> RenderedChat:
        template = self._templates.chosen(variables.get("tools") is not None)
        variables = {"add_generation_prompt": add_generation_prompt, **variables}
        return template.render(messages, variables, self._escaper, self._defaults)

    def _with_prefix(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._prefix)] == self._prefix else self._prefix + ids

    def _ids_of(self, names: Iterable[str]) -> set[int]:
        return {id for id in map(self._vocabulary.id_of, names) if id is not None}

    def _end_of_turn(self) -> list[int]:
        """The first control token that the template writes after a reply, or failing that its first added token."""
        render = functools.partial(self.render_chat, add_generation_prompt=False)
        try:
            after = text_after_reply(self._templates.chosen(has_tools=False), render)
            token = self._vocabulary.id_of(after)  # It is usually just one, and encoding takes far longer.
            ids = [token] if token is not None and token in self._vocabulary.special_ids else self.encode(after)
        except InferError:  # Raw completion needs no template, and a chat reports the fault itself.
            return []
        special = [id for id in ids if id in self._vocabulary.special_ids]
        return special[:1] or [id for id in ids[:1] if id in self._vocabulary.added_ids]


def _slices(text: str) -> Iterator[str]:
    return (well_formed(text[at : at + _SLICE]) for at in range(0, len(text), _SLICE))
