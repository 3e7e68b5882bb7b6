"""Splits a reply that is a series of messages, each under a header that says what it is."""

from __future__ import annotations

from infer.text.dialects import Header
from infer.text.literals import Literals
from infer.text.reply_parser import ReplyFormat, ReplyParser
from infer.text.reply_parts import Kind, Parser, Part, PartWriter
from infer.text.scanner import Mismatch, Reading, Sink

_BETWEEN_MESSAGES = "\n\n"
"""What sets apart the texts of two messages of one kind."""


def parser_for(form: ReplyFormat) -> Parser:
    return ChannelParser(form) if form.channels else ReplyParser(form)


class ChannelParser(Parser):
    """Gives out each message as reasoning, as text or as a call, in any order and without the markup around it.

    A reply with no header is text, and so is a message to a recipient that is no call, together with its header.
    """

    def __init__(self, form: ReplyFormat) -> None:
        super().__init__()
        assert form.channels
        self._form = form
        self._dialect = form.channels
        self._kinds_given: set[Kind] = set()

    def _reply(self) -> Reading[None]:
        scanner = self._scanner
        dialect = self._dialect
        if self._form.open_header or not (yield from scanner.sees(*dialect.header_starts)):
            yield from self._body(self._form.open_header or Header())
        while (yield from scanner.sees(*dialect.header_starts)):
            yield from scanner.take(dialect.opening)
            start = scanner.position
            pieces: list[str] = []
            if not (yield from scanner.until((dialect.separator,), pieces.append)):
                self._sink(Kind.TEXT)("" if scanner.was_cut else "".join(pieces))
                return
            yield from scanner.read(len(dialect.separator))
            yield from scanner.read(len((yield from scanner.peek(dialect.gap))))
            header = dialect.read_header("".join(pieces))
            if header.recipient is None:
                yield from self._body(header)
            elif not (yield from self._call(header.recipient)):
                scanner.rewind(start)
                yield from scanner.spaces()
                yield from self._body(Header())
            elif self._form.tools.is_single:
                yield from scanner.until((), lambda _: None)
            else:
                yield from scanner.skip("}")
                yield from scanner.spaces()
                yield from self._text(self._sink(Kind.TEXT), dialect.header_markers)

    def _body(self, header: Header) -> Reading[None]:
        if header.is_reasoning:  # If the model forgets to close its reasoning, the answer is still found.
            yield from self._text(self._sink(Kind.REASONING), self._dialect.header_markers)
        elif self._form.is_constrained and not self._form.tools.is_forced:
            yield from self._scanner.until((), self._sink(Kind.TEXT))
        else:
            yield from self._text(self._sink(Kind.TEXT), ())

    def _text(self, sink: Sink, other_ends: tuple[str, ...]) -> Reading[None]:
        """Reads to the end of a message. A closing marker amid text is text, since the model may be quoting it."""
        scanner = self._scanner
        closing = self._dialect.closing
        while (yield from scanner.until((closing, *other_ends), sink)) == closing:
            yield from scanner.read(len(closing))
            if (yield from scanner.sees(*self._dialect.header_starts)):
                return
            spaces = yield from scanner.spaces()
            if not scanner.unread:
                return
            sink(closing + spaces)

    def _call(self, name: str) -> Reading[bool]:
        """Reads a message's arguments, and tells whether they made a call."""
        scanner = self._scanner
        writer = PartWriter(self._parts, self._form.tools.schemas, self._dialect, is_first=True)
        self.is_in_call = True
        try:
            writer.begin(name)
            if not ((yield from scanner.sees(self._dialect.closing)) or (yield from scanner.sees_end())):
                yield from Literals(scanner).arguments(writer.write)
        except Mismatch:
            writer.abandon(is_cut=scanner.was_cut)
            return False
        finally:
            self.is_in_call = False
        writer.finish()
        return True

    def _sink(self, kind: Kind) -> Sink:
        """What takes the text of one message."""
        lead = _BETWEEN_MESSAGES if kind in self._kinds_given else ""

        def add(text: str) -> None:
            nonlocal lead
            if text:
                self._parts.append(Part(kind, lead + text))
                self._kinds_given.add(kind)
                lead = ""

        return add
