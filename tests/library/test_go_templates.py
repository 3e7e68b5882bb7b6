"""Go's templates as Jinja. `go_templates.json` has the prompts that Ollama 0.24 renders with them."""

import json
from pathlib import Path

import pytest

import infer
from infer.library import Defaults
from infer_ollama.go_template import Untranslatable, to_jinja
from oracle_cases import MODELS

RECORDED = json.loads(Path(__file__).with_name("go_templates.json").read_text("utf-8"))
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def tokenizer_with():
    tokenizer = infer.load_tokenizer(MODELS / "qwen3/hf")
    return lambda template: tokenizer.with_defaults(Defaults(), to_jinja(template))


@pytest.mark.parametrize("name", RECORDED["templates"])
def test_prompts_are_those_that_ollama_makes(name, tokenizer_with):
    tokenizer = tokenizer_with(RECORDED["templates"][name])
    for chat, prompt in RECORDED["prompts"][name].items():
        assert tokenizer.render_chat(**RECORDED["chats"][chat]) == prompt, chat


def test_the_dialects_of_a_template_are_recognised(tokenizer_with):
    dialects = tokenizer_with(RECORDED["templates"]["turns"]).dialect()
    assert (dialects.calling.name, dialects.reasoning.opening) == ("hermes", "<think>")


def test_a_tool_is_printed_as_json(tokenizer_with):
    tokenizer = tokenizer_with("{{ range .Tools }}{{ .Function }}{{ end }}{{ range .Messages }}{{ .Content }}{{ end }}")
    assert tokenizer.render_chat(HI, tools=[{"type": "function", "function": {"name": "f"}}]) == '{"name":"f"}Hi'


def test_a_marker_in_a_message_stays_text(tokenizer_with):
    tokenizer = tokenizer_with("{{ .Prompt }}<|im_end|>")
    (marker,) = tokenizer.encode("<|im_end|>")
    assert tokenizer.encode_chat([{"role": "user", "content": "<|im_end|>"}]).count(marker) == 1


def test_a_function_with_no_translation_refuses_the_chats_that_reach_it(tokenizer_with):
    tokenizer = tokenizer_with('{{ if .Think }}{{ printf "%q" .Prompt }}{{ end }}{{ .Prompt }}')
    assert tokenizer.render_chat(HI) == "Hi"
    with pytest.raises(infer.InferError, match="calls printf"):
        tokenizer.render_chat(HI, enable_thinking=True)


@pytest.mark.parametrize(
    "template",
    ["{{ if .Prompt }}", "{{ end }}", "{{ .Prompt", '{{ "a }}', "{{ $x }}", "{{ (not }}", '{{ define "x" }}{{ end }}'],
)
def test_a_broken_template_is_refused(template):
    with pytest.raises(Untranslatable):
        to_jinja(template)
