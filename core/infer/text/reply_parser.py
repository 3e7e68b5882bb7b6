"""Splits a reply into reasoning, text and tool calls as it arrives. How it is cut into pieces makes no difference."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from infer.text.calls import FUNCTION_END, FUNCTION_TAG, CallReader
from infer.text.dialects import HERMES, PYTHON_TAG, Calling, Dialect, Thinking
from infer.text.literals import voiding
from infer.text.scanner import SPACE, Mismatch, Reading, Scanner, Sink
from infer.text.tools import Tools

_BEFORE_A_CALL = (PYTHON_TAG, "[", ",", ";", "```json", "```xml", "```")
_FENCE = "```json"
_AFTER_A_CALL = ("}", "]", ";", FUNCTION_END)


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    ARGUMENTS = auto()
    """More of the call that is being written. Its first part has the name. It may yet turn out to be text."""
    CALL = auto()
    """A whole call, right after the last of its `ARGUMENTS`."""


class Part(NamedTuple):
    kind: Kind
    text: str
    """Of a call, its arguments."""
    name: str = ""


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may consist of: a block of reasoning, and then text and calls."""

    thinking: Thinking | None = None
    is_thinking: bool = False
    """The prompt has opened the block."""
    calling: Calling = HERMES
    tools: Tools = field(default_factory=Tools)
    markers: tuple[str, ...] = ()
    """Control tokens with these names must reach the splitter."""
    is_constrained: bool = False
    """The answer is then given out exactly, and nothing inside it is a call."""

    @classmethod
    def after(
        cls, prompt_end: str, dialect: Dialect, tools: Tools, *, is_constrained: bool = False, prefill: str = ""
    ) -> ReplyFormat:
        """The template's last words and then the prefill tell whether the model is reasoning, has done so, or may."""
        thinking = dialect.thinking
        is_thinking = False
        if thinking:
            end = prompt_end.rstrip()
            is_open = end.endswith(thinking.opening) or prefill.lstrip().startswith(thinking.opening)
            is_thinking = is_open and thinking.closing not in prefill
            if not is_thinking and (prefill.strip() or end.endswith(thinking.closing)):
                thinking = None
        markers = (*(dialect.thinking_markers if thinking else ()), *(dialect.calling.markers if tools.schemas else ()))
        return cls(thinking, is_thinking, dialect.calling, tools, markers, is_constrained)


@dataclass(frozen=True)
class _Block:
    """What came of reading the calls within one pair of markers."""

    count: int
    reach: int
    """How far the text looked like calls."""
    is_closed: bool = False
    is_broken: bool = False
    """Whether the last began as a call, and is none."""


class ReplyParser:
    """Reads one reply.

    A call after its opening marker is given out while it is written. One with no such marker, or inside the reasoning,
    might be an example. It is held, and counts only if what follows it leaves no doubt.
    """

    def __init__(self, form: ReplyFormat) -> None:
        self._form = form
        self._calling = form.calling
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._space = ""
        """White space that is dropped if only a marker or calls follow it."""
        self._has_text = False
        self._follows_call = False
        # A grammar holds a call from its opening marker on, so it could not vouch for any other.
        self._takes_stray_calls = bool(form.tools.schemas) and not form.is_constrained and not form.tools.strict
        self.is_in_call = False
        """From the end of an opening marker in the answer to the end of its closing one."""
        self._reading = self._reply()

    @property
    def held(self) -> str:
        """Outside a call, the end of the text that may be the start of a marker."""
        return self._scanner.unread

    def push(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> list[Part]:
        """`is_cut` says of the last text that the model did not end the reply itself."""
        self._scanner.feed(text)
        if is_last:
            self._scanner.end(is_cut=is_cut)
        next(self._reading, None)
        parts = _joined(self._parts)
        self._parts.clear()
        return parts

    def _reply(self) -> Reading[None]:
        thinking = self._form.thinking
        if thinking and (self._form.is_thinking or (yield from self._opens(thinking))):
            yield from self._reasoning(thinking)
        if self._form.tools.schemas:
            yield from self._text_and_calls()
        if self._follows_call and self._form.tools.is_single:
            yield from self._scanner.until((), lambda _: None)
        yield from self._scanner.until((), self._say_rest)
        self._say_rest("")

    def _opens(self, thinking: Thinking) -> Reading[bool]:
        if self._form.is_constrained and not (yield from self._scanner.peek(thinking.opening)):
            return False
        return bool((yield from self._scanner.take(thinking.opening)))

    def _reasoning(self, thinking: Thinking) -> Reading[None]:
        scanner = self._scanner
        yield from self._skip_line_ends()
        opening = self._calling.opening if self._takes_stray_calls else ""
        markers = (thinking.closing, opening) if opening else (thinking.closing,)
        while True:
            marker = yield from scanner.until(markers, self._think)
            if marker != opening or not marker or (yield from self._calls_that_end_the_reply(thinking)):
                break
        self._space = ""
        yield from scanner.take(thinking.closing)
        if not self._form.is_constrained:
            yield from self._skip_line_ends()
        elif (yield from scanner.peek(thinking.gap)):
            yield from scanner.read(len(thinking.gap))

    def _skip_line_ends(self) -> Reading[None]:
        while (yield from self._scanner.peek("\n")):
            yield from self._scanner.read(1)

    def _calls_that_end_the_reply(self, thinking: Thinking) -> Reading[bool]:
        """A model may go from its reasoning to its calls and stop, and never close the block."""
        start = self._scanner.position
        parts: list[Part] = []
        while (yield from self._scanner.take(self._calling.opening)):
            block = yield from self._read_calls(parts, most=None)
            if not block.count:
                break
            yield from self._scanner.skip(self._calling.closing)
            if (yield from self._scanner.sees_end()):
                yield from self._scanner.run(SPACE)
                self._add_calls(parts)
                return True
        yield from self._pass_over(start, self._scanner.position, thinking.closing, self._think)
        return False

    def _text_and_calls(self) -> Reading[None]:
        """It returns at the end, or when no call can follow."""
        scanner = self._scanner
        opening = self._calling.opening
        markers = self._calling.starts
        if opening:
            markers = (opening, *markers, _FENCE) if self._takes_stray_calls else (opening,)
        replace_the_answer = self._form.is_constrained or not opening
        while not (self._follows_call and self._form.tools.is_single):
            if replace_the_answer:
                self._say((yield from scanner.run(SPACE)))
                marker = yield from scanner.peek(*markers)
            else:
                marker = yield from scanner.until(markers, self._say)
            if not marker:
                break
            yield from self._marked_calls() if marker == opening or not opening else self._unmarked_calls(marker)
            if self._follows_call:
                yield from scanner.skip(self._calling.closing)  # Models double it.
            elif replace_the_answer:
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
            self._say((yield from scanner.read(len(self._calling.opening))))
        if block.is_broken and self._calling.opening:
            yield from self._rest_of_broken_call()

    def _rest_of_broken_call(self) -> Reading[None]:
        """It is text up to its own closing marker. A call inside it is one that its arguments quote."""
        depth = 1
        while depth:
            marker = yield from self._scanner.until((self._calling.opening, self._calling.closing), self._say)
            if not marker:
                return
            depth += 1 if marker == self._calling.opening else -1
            self._say((yield from self._scanner.read(len(marker))))

    def _unmarked_calls(self, marker: str) -> Reading[None]:
        """The closing marker shows that they are meant. So does the end of a reply, if they cannot be mere JSON."""
        scanner = self._scanner
        start = scanner.position
        parts: list[Part] = []
        block = yield from self._read_calls(parts, most=None)
        are_meant = block.is_closed
        if block.count and not are_meant and (marker == FUNCTION_TAG or not self._has_text):
            yield from scanner.take("```" if marker == _FENCE else "")
            are_meant = (yield from scanner.sees(self._calling.opening)) or (yield from scanner.sees_end())
        if are_meant:
            self._add_calls(parts)
        else:
            yield from self._pass_over(start, block.reach, self._calling.opening, self._say)

    def _pass_over(self, start: int, end: int, marker: str, sink: Sink) -> Reading[None]:
        """Gives out what was read in vain, up to any marker in it. So no text is tried again and again."""
        self._scanner.rewind(start)
        text = (yield from self._scanner.read(max(end - start, 1))).partition(marker)[0]
        self._scanner.rewind(start + len(text))
        sink(text)

    def _read_calls(self, parts: list[Part], most: int | None) -> Reading[_Block]:
        """The calls within one pair of markers, from after the opening one."""
        scanner = self._scanner
        calling = self._calling
        count = 0
        while count != most:
            start = scanner.position
            writer = _PartWriter(parts)
            reader = CallReader(scanner, self._form.tools.schemas, calling.opening, calling.closing, writer)
            try:
                yield from scanner.skip(*_BEFORE_A_CALL, "" if count else calling.opening)
                yield from reader.read()
            except Mismatch:
                writer.abandon(is_cut=scanner.was_cut)
                reach = scanner.position if reader.looks_like_a_call else start
                scanner.rewind(start)
                return _Block(count, reach, is_broken=reader.looks_like_a_call)
            writer.finish()
            count += 1
            if (calling.closing or count != most) and (yield from self._closes()):
                return _Block(count, scanner.position, is_closed=True)
        return _Block(count, scanner.position)

    def _closes(self) -> Reading[bool]:
        """Reads what models leave after a call, and the closing marker if that is next."""
        scanner = self._scanner
        yield from scanner.skip(*_AFTER_A_CALL)
        start = scanner.position
        yield from scanner.take("```")
        if (yield from scanner.take(self._calling.closing)):
            return True
        yield from scanner.run(SPACE)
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

    def _think(self, text: str) -> None:
        words = text.rstrip("\n")
        if words:
            self._parts.append(Part(Kind.REASONING, self._space + words))
            self._space = ""
        self._space += text[len(words) :]

    def _say(self, text: str) -> None:
        words = text.rstrip()
        if words:
            said = self._space + words
            self._add_text(said.lstrip() if self._follows_call and not self._has_text else said)
            self._space = ""
            self._has_text = True
            self._follows_call = False
        self._space += text[len(words) :]

    def _say_rest(self, text: str) -> None:
        """No call can follow, so white space is held only while it is all that has come after one."""
        self._say(text)
        if not self._follows_call:
            self._add_text(self._space)
            self._space = ""

    def _add_text(self, text: str) -> None:
        self._parts.append(Part(Kind.TEXT, text))


class _PartWriter:
    """Adds one call to a list of parts. The last brace waits for the end, so a call that breaks off is never JSON."""

    def __init__(self, parts: list[Part]) -> None:
        self._parts = parts
        self._name = ""
        self._pieces: list[str] = []

    def begin(self, name: str) -> None:
        self._name = name
        self._parts.append(Part(Kind.ARGUMENTS, "{", name))

    def write(self, members: str) -> None:
        self._pieces.append(members)
        self._parts.append(Part(Kind.ARGUMENTS, members))

    def finish(self) -> None:
        self._parts.append(Part(Kind.ARGUMENTS, "}"))
        self._parts.append(Part(Kind.CALL, f"{{{''.join(self._pieces)}}}", self._name))

    def abandon(self, *, is_cut: bool) -> None:
        """Takes the call back if none of it has gone out. Otherwise it is made void, unless a limit has cut it."""
        if not self._name:
            return
        unsent = list(itertools.takewhile(lambda part: part.kind is Kind.ARGUMENTS, reversed(self._parts)))
        if any(part.name for part in unsent):
            del self._parts[-1 - [bool(part.name) for part in unsent].index(True) :]
        elif not is_cut:
            self.write(voiding("".join(self._pieces)))


def _joined(parts: list[Part]) -> list[Part]:
    """Neighbours of one kind become one part, and empty ones go. A part with a name starts a new one."""
    starts = itertools.accumulate(bool(part.name) for part in parts)
    joined = []
    for (kind, _), group in itertools.groupby(zip(parts, starts, strict=True), lambda pair: (pair[0].kind, pair[1])):
        run = [part for part, _ in group]
        joined.append(Part(kind, "".join(part.text for part in run), run[0].name))
    return [part for part in joined if part.text]
