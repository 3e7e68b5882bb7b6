"""Renders a reply's Markdown on a terminal while it is written."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, Segments

from infer.cli.output import without_controls

# HTML, images and link definitions stay as the model wrote them, since a terminal would show nothing of them.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable(["image", "reference"])
_SECONDS_BETWEEN_DRAWS = 0.05
_DRAWING_SHARE = 0.1


@contextmanager
def rendering(console: Console | None = None) -> Iterator[Callable[[str], None]]:
    """Yield a function that takes each next piece of the reply."""
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        blocks = _Blocks(live)
        try:
            yield blocks.add
        finally:
            blocks.print(blocks.unfinished)


class _Blocks:
    """A block is printed once, when the next has begun. Until then, its end is drawn again as it grows."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._next_draw = 0.0
        self._has_printed = False
        self.unfinished = ""

    def add(self, piece: str) -> None:
        self.unfinished += without_controls(piece)
        started = time.monotonic()
        if started >= self._next_draw:
            self._draw()
            self._next_draw = started + max(_SECONDS_BETWEEN_DRAWS, (time.monotonic() - started) / _DRAWING_SHARE)

    def print(self, text: str) -> None:
        self._live.update("")
        if text.strip():
            self._live.console.print(self._rendered(text, most_lines=None))
            self._has_printed = True

    def _draw(self) -> None:
        lines = self.unfinished.split("\n")
        # The last line may yet turn out to belong to the block before it.
        tokens = _PARSER.parse("\n".join(lines[:-1]))
        last_start = max((token.map[0] for token in tokens if token.level == 0 and token.map), default=0)
        self.unfinished = "\n".join(lines[last_start:])
        self.print("\n".join(lines[:last_start]))
        self._live.update(self._rendered(self.unfinished, self._live.console.height - 1), refresh=True)

    def _rendered(self, text: str, most_lines: int | None) -> Segments:
        markdown = Markdown("", hyperlinks=False)
        markdown.parsed = _PARSER.parse(text)
        for token in (child for block in markdown.parsed for child in block.children or ()):
            if token.type == "softbreak":  # A model means its line breaks, as in a poem.
                token.type = "hardbreak"
        lines = self._live.console.render_lines(markdown, pad=False)
        if self._has_printed and lines and any(segment.text for segment in lines[0]):
            lines.insert(0, [])
        shown = lines[-most_lines:] if most_lines else lines
        return Segments([segment for line in shown for segment in (*line, Segment.line())])
