import io

import pytest
from rich.console import Console

from infer.cli import markdown

REPLY = """Some **bold** words
on two lines.

1. one

2. two

```python
if a < b:

    pass
```

| a | b |
|---|---|
| 1 | 2 |

List<String> and <div>kept</div>, [a link](https://example.org), ![alt](x.png)

[1]: https://example.org/source"""


def shown(pieces, **console):
    screen = io.StringIO()
    with markdown.rendering(Console(file=screen, width=100, **console)) as write:
        for piece in pieces:
            write(piece)
    return [line.rstrip() for line in screen.getvalue().splitlines()]


@pytest.fixture(autouse=True)
def drawn_after_each_piece(monkeypatch):
    monkeypatch.setattr(markdown, "_SECONDS_BETWEEN_DRAWS", 0)
    monkeypatch.setattr(markdown, "_DRAWING_SHARE", float("inf"))


def test_markup_is_rendered_and_nothing_else_is_lost():
    text = "\n".join(shown([REPLY]))
    assert "Some bold words\non two lines." in text and "```" not in text and "|---" not in text
    for kept in (
        "if a < b:",
        "List<String>",
        "<div>kept</div>",
        "(https://example.org)",
        "x.png",
        "example.org/source",
    ):
        assert kept in text


def test_the_result_is_the_same_however_the_reply_arrives():
    pieces = [REPLY[start : start + 3] for start in range(0, len(REPLY), 3)]
    assert list(filter(None, shown(pieces))) == list(filter(None, shown([REPLY])))


def test_a_reply_cannot_steer_the_terminal():
    text = "\n".join(shown(["a\x1b]0;title\x07 &#27;]1;x [b](https://example.org/\x1b)"], force_terminal=True))
    assert "\x1b]" not in text and "\x07" not in text
