"""Which dialect a template gets, and what a plugin's own dialect can do."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from infer.cli.scaffold import Names, render
from infer.errors import InferError
from infer.text.dialect_choice import TemplateDialects
from infer.text.dialects import Call, CallDialect, ChannelDialect, ReasoningDialect, from_text
from infer.text.testing import parse_reply
from puppets import DIALECTS

MINE = CallDialect(
    name="mine",
    recognises=lambda template: "<c>" in template,
    opening="<c>",
    closing="</c>",
    read=from_text(lambda text: Call("f", {"n": json.loads(text)})),
)


def test_the_highest_rank_wins_in_any_order_and_a_plugins_default_beats_ours():
    for installed in ([MINE, *DIALECTS], [*DIALECTS, MINE]):
        chosen = TemplateDialects.choose("<c> <tool_call> <think>", installed)
        assert (chosen.calling.name, chosen.reasoning.name) == ("mine", "think")


def test_a_tie_names_both():
    with pytest.raises(InferError, match="'mine' and 'yours'"):
        TemplateDialects.choose("<c>", [replace(MINE, name="yours"), MINE])


@pytest.mark.parametrize("kind", [CallDialect, ChannelDialect, ReasoningDialect])
def test_ours_never_tie(kind):
    ranks = [dialect.rank for dialect in DIALECTS if isinstance(dialect, kind)]
    assert len(set(ranks)) == len(ranks) and max(ranks) < 0


def test_json_is_read_with_no_plugin():
    assert parse_reply([], "", '<tool_call>{"name": "f"}</tool_call>', {"f": {}}).calls == [("f", {})]


@pytest.mark.parametrize(
    ("output", "text", "numbers"),
    [
        ("a <c>1</c><c>2</c>", "a", [1, 2]),
        ("<c>1", "", [1]),
        ("<c>one</c><c>2</c>", "<c>one</c>", [2]),
        ("<c>NaN</c>", "<c>NaN</c>", []),
        ("{}", "{}", []),
    ],
)
def test_a_function_of_the_finished_text_is_enough(output, text, numbers):
    assert parse_reply([MINE], "<c>", output, {"f": {}}) == ("", text, [("f", {"n": n}) for n in numbers])


def test_the_manuals_examples_run_and_show_what_the_scaffold_writes():
    page = (Path(__file__).parents[2] / "docs/plugin-dialect.md").read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec("\n".join(blocks), {})
    assert blocks[0] in render("dialect", Names("my-calls"))[Path("src/infer_my_calls/dialect.py")]


def test_a_dialect_that_fails_is_named():
    with pytest.raises(InferError, match="the dialect 'mine' failed"):
        TemplateDialects.choose("", [replace(MINE, recognises="<c>")])


def test_a_plugins_dialect_is_not_taken_for_a_template_that_has_no_calls():
    greedy = replace(MINE, recognises=lambda template: "<tool_call>" in template)
    assert TemplateDialects.choose("{{ messages }}", [*DIALECTS, greedy]).calling.name == "hermes"
