"""What a reply may consist of, and the parser of one that has a block of reasoning and then text and tool calls."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from infer.text.calls import read_json
from infer.text.dialect_choice import JSON_CALLS, TemplateDialects
from infer.text.dialects import CallDialect, ChannelDialect, Header, ReasoningDialect
from infer.text.reply_parts import Kind, Parser, Part, PartWriter
from infer.text.scanner import Mismatch, Reading, Sink
from infer.text.tools import Tools

_FENCE = "```json"


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may consist of: a block of reasoning and then text and calls, or else messages in channels."""

    reasoning: ReasoningDialect | None = None
    starts_in_reasoning: bool = False
    calling: CallDialect = JSON_CALLS
    tools: Tools = field(default_factory=Tools)
    markers: tuple[str, ...] = ()
    """Control tokens with these names must reach the parser."""
    is_constrained: bool = False
    """A grammar decides the answer. It is then given out exactly, and nothing inside it is a call."""
    prefix: str = ""
    """The end of the prompt, where the parser must read that as the start of the reply."""
    channels: ChannelDialect | None = None
    """If there is one, it takes the place of `reasoning` and `calling`."""
    open_header: Header | None = None
    """With channels, the header of a message that the prompt has begun."""

    @classmethod
    def after(
        cls,
        prompt_end: str,
        dialects: TemplateDialects,
        tools: Tools,
        *,
        is_constrained: bool = False,
        prefill: str = "",
    ) -> ReplyFormat:
        """The format of the reply to a prompt, whose end tells whether the model is reasoning, has done so, or may."""
        channels = dialects.channels
        if channels:
            return cls(
                tools=tools,
                markers=channels.markers,
                is_constrained=is_constrained,
                channels=channels,
                open_header=channels.open_header(prompt_end + prefill),
            )
        reasoning = dialects.reasoning
        starts_in_reasoning = False
        if reasoning:
            end = prompt_end.rstrip()
            is_open = end.endswith(reasoning.opening) or prefill.lstrip().startswith(reasoning.opening)
            starts_in_reasoning = is_open and reasoning.closing not in prefill
            if not starts_in_reasoning and (prefill.strip() or end.endswith(reasoning.closing)):
                reasoning = None
        calling = dialects.calling
        prefix = calling.opening if prompt_end.endswith(calling.opening) and not (prefill or is_constrained) else ""
        is_ambiguous = prefix or any(header.startswith(calling.opening) for header in calling.headers)
        if tools.strict and is_ambiguous and not is_constrained:  # No marker tells a grammar when to take over.
            calling = replace(calling, opening="")
        markers = calling.header_markers + (reasoning.markers if reasoning else ())
        markers += calling.markers if tools.schemas else ()
        return cls(reasoning, starts_in_reasoning, calling, tools, markers, is_constrained, prefix)


@dataclass(frozen=True)
class _Block:
    """What came of reading the calls within one pair of markers."""

    count: int
    reach: int
    """How far the text looked like calls."""
    is_closed: bool = False
    is_broken: bool = False
    """Whether the last one began as a call, and is none."""


class ReplyParser(Parser):
    """Splits a reply into a block of reasoning, text, and the calls that stand between markers in that text.

    A call after its opening marker is given out while it is written. One with no such marker, or inside the reasoning,
    might be an example. It is held, and counts only if what follows it leaves no doubt.
    """

    def __init__(self, form: ReplyFormat) -> None:
        super().__init__()
        self._form = form
        self._calling = form.calling
        self._scanner.append(form.prefix)
        self._space = ""
        """White space that is dropped if only a marker or calls follow it."""
        self._has_text = False
        self._follows_call = False
        # A grammar allows only JSON after an opening marker, and could not vouch for a call anywhere else.
        has_grammar = form.is_constrained or bool(form.tools.strict)
        self._takes_stray_calls = bool(form.tools.schemas) and not has_grammar
        self._read_call = read_json if has_grammar else form.calling.read

    def _reply(self) -> Reading[None]:
        reasoning = self._form.reasoning
        if reasoning and (self._form.starts_in_reasoning or (yield from self._opens(reasoning))):
            yield from self._reasoning(reasoning)
        if self._form.tools.schemas:
            yield from self._text_and_calls()
        if self._follows_call and self._form.tools.is_single:
            yield from self._scanner.until((), lambda _: None)
        yield from self._text_until((), self._add_final_text)
        self._add_final_text("")

    def _text_until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """As `Scanner.until`, but it drops the dialect's headers."""
        headers = () if self._form.is_constrained else self._calling.headers
        while True:
            marker = yield from self._scanner.until(markers + headers, sink)
            header = yield from self._scanner.peek(*headers)
            if not header:
                return marker
            yield from self._scanner.read(len(header))

    def _opens(self, reasoning: ReasoningDialect) -> Reading[bool]:
        if self._form.is_constrained and not (yield from self._scanner.peek(reasoning.opening)):
            return False
        return bool((yield from self._scanner.take(reasoning.opening)))

    def _reasoning(self, reasoning: ReasoningDialect) -> Reading[None]:
        scanner = self._scanner
        yield from self._skip_line_ends()
        opening = self._calling.opening if self._takes_stray_calls else ""
        markers = (reasoning.closing, opening) if opening else (reasoning.closing,)
        while True:
            marker = yield from scanner.until(markers, self._add_reasoning)
            if marker != opening or not marker or (yield from self._calls_that_end_the_reply(reasoning)):
                break
        self._space = ""
        yield from scanner.take(reasoning.closing)
        if not self._form.is_constrained:
            yield from self._skip_line_ends()
        elif (yield from scanner.peek(reasoning.gap)):
            yield from scanner.read(len(reasoning.gap))

    def _skip_line_ends(self) -> Reading[None]:
        while (yield from self._scanner.peek("\n")):
            yield from self._scanner.read(1)

    def _calls_that_end_the_reply(self, reasoning: ReasoningDialect) -> Reading[bool]:
        """A model may go from its reasoning to its calls and stop, and never close the block."""
        start = self._scanner.position
        parts: list[Part] = []
        while (yield from self._scanner.take(self._calling.opening)):
            block = yield from self._read_calls(parts, most=None)
            if not block.count:
                break
            yield from self._scanner.skip(self._calling.closing)
            if (yield from self._scanner.sees_end()):
                yield from self._scanner.spaces()
                self._add_calls(parts)
                return True
        yield from self._pass_over(start, self._scanner.position, reasoning.closing, self._add_reasoning)
        return False

    def _text_and_calls(self) -> Reading[None]:
        """Reads the answer to its end, or until no call can follow."""
        scanner = self._scanner
        opening = self._calling.opening
        markers = self._calling.starts
        if opening:
            markers = (opening, *markers, _FENCE) if self._takes_stray_calls else (opening,)
        calls_replace_answer = self._form.is_constrained or not opening
        while not (self._follows_call and self._form.tools.is_single):
            if calls_replace_answer:
                self._add_text((yield from scanner.spaces()))
                marker = yield from scanner.peek(*markers)
            else:
                marker = yield from self._text_until(markers, self._add_text)
            if not marker:
                break
            if marker == opening or not opening:
                yield from self._marked_calls()
            else:
                yield from self._unmarked_calls(marker)
            if self._follows_call:
                yield from scanner.skip(self._calling.closing)  # Models double it.
            elif calls_replace_answer:
                break

    def _marked_calls(self) -> Reading[None]:
        scanner = self._scanner
        start = scanner.position
        yield from scanner.read(len(self._calling.opening))
        self.is_in_call = True
        block = yield from self._read_calls(self._parts, most=1 if self._form.tools.is_single else None)
        self.is_in_call = False
        self._follows_call = block.count > 0
        if not block.count:
            scanner.rewind(start)
            self._add_text((yield from scanner.read(len(self._calling.opening))))
        if block.is_broken and self._calling.opening:
            yield from self._rest_of_broken_call()

    def _rest_of_broken_call(self) -> Reading[None]:
        """A broken call is text up to its own closing marker, since a call inside it is one that it quotes."""
        markers = tuple(filter(None, (self._calling.opening, self._calling.closing)))
        depth = 1
        while depth:
            marker = yield from self._scanner.until(markers, self._add_text)
            if not marker:
                return
            depth += 1 if marker == self._calling.opening else -1
            self._add_text((yield from self._scanner.read(len(marker))))

    def _unmarked_calls(self, marker: str) -> Reading[None]:
        """Calls with no opening marker count if a closing one follows, or if they end the reply and are not data."""
        scanner = self._scanner
        start = scanner.position
        parts: list[Part] = []
        block = yield from self._read_calls(parts, most=None, is_marked=False)
        are_meant = block.is_closed
        if block.count and not are_meant and (marker == self._calling.unmistakable_start or not self._has_text):
            yield from scanner.take("```" if marker == _FENCE else "")
            are_meant = (yield from scanner.sees(self._calling.opening)) or (yield from scanner.sees_end())
        if are_meant:
            self._add_calls(parts)
        else:
            yield from self._pass_over(start, block.reach, self._calling.opening, self._add_text)

    def _pass_over(self, start: int, end: int, marker: str, sink: Sink) -> Reading[None]:
        """Gives out what was read in vain, up to any marker in it. So no text is tried again and again."""
        self._scanner.rewind(start)
        text = (yield from self._scanner.read(max(end - start, 1))).partition(marker)[0]
        self._scanner.rewind(start + len(text))
        sink(text)

    def _read_calls(self, parts: list[Part], most: int | None, *, is_marked: bool = True) -> Reading[_Block]:
        """Reads the calls within one pair of markers, from after the opening one."""
        scanner = self._scanner
        calling = self._calling
        count = 0
        while count != most:
            start = scanner.position
            writer = PartWriter(parts, self._form.tools.schemas, calling, is_first=is_marked and not count)
            try:
                yield from scanner.skip("" if count else calling.opening, *calling.skip_before)
                yield from self._read_call(scanner, writer)
            except Mismatch:
                writer.abandon(is_cut=scanner.was_cut)
                reach = scanner.position if writer.looks_like_a_call else start
                scanner.rewind(start)
                return _Block(count, reach, is_broken=writer.looks_like_a_call)
            writer.finish()
            count += 1
            if (calling.closing or count != most) and (yield from self._closes()):
                return _Block(count, scanner.position, is_closed=True)
        return _Block(count, scanner.position)

    def _closes(self) -> Reading[bool]:
        """Reads what models leave after a call, and the closing marker if that is next."""
        scanner = self._scanner
        yield from scanner.skip(*self._calling.skip_after)
        start = scanner.position
        yield from scanner.take("```")
        if (yield from scanner.take(self._calling.closing)):
            return True
        yield from scanner.spaces()
        if scanner.unread and self._calling.closing.startswith(scanner.unread):  # The reply has ended inside it.
            yield from scanner.read(len(scanner.unread))
        else:
            scanner.rewind(start)
        return False

    def _add_calls(self, parts: list[Part]) -> None:
        if self._form.tools.is_single:
            parts = parts[: [part.kind for part in parts].index(Kind.CALL) + 1]
        self._parts += parts
        self._follows_call = True

    def _add_reasoning(self, text: str) -> None:
        words = text.rstrip("\n")
        if words:
            self._parts.append(Part(Kind.REASONING, self._space + words))
            self._space = ""
        self._space += text[len(words) :]

    def _add_text(self, text: str) -> None:
        words = text.rstrip()
        if words:
            spaced = self._space + words
            self._emit_text(spaced.lstrip() if self._follows_call and not self._has_text else spaced)
            self._space = ""
            self._has_text = True
            self._follows_call = False
        self._space += text[len(words) :]

    def _add_final_text(self, text: str) -> None:
        """No call can follow, so white space is held only while it is all that has come after one."""
        self._add_text(text)
        if self._space and not self._follows_call:
            self._emit_text(self._space)
            self._space = ""

    def _emit_text(self, text: str) -> None:
        self._parts.append(Part(Kind.TEXT, text))
