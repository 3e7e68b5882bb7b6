import pytest

from infer.text.reply_parser import ReplyFormat, ReplyParser
from infer.text.reply_parts import Kind
from infer.text.tools import Tools
from puppets import dialects_of

QWEN, GEMMA = r"</think>\n\n", "<|channel>"
CASES = [
    (QWEN, "<think>\n", "Hm.\n\nSo.\n</think>\n\nYes.\n", "Hm.\n\nSo.", "Yes.\n"),
    (QWEN, "<think>\n\n</think>\n\n", "Yes </think> no.", "", "Yes </think> no."),
    (QWEN, "", "\n<think>\nHm </th.\n</think>\n\n  Yes.", "Hm </th.", "  Yes."),
    (QWEN, "", " Use <think> tags.", "", " Use <think> tags."),
    (QWEN, "", "<thi", "", "<thi"),
    (QWEN, "<think>", "Cut </thi", "Cut </thi", ""),
    (GEMMA, "", "<|channel>thought\nHm.\n<channel|>Yes.", "Hm.", "Yes."),
    (GEMMA, "<|channel>thought\n<channel|>", "Yes.", "", "Yes."),
    ("", "", "<think>a</think>b", "", "<think>a</think>b"),
]


@pytest.mark.parametrize(("signs", "start", "output", "reasoning", "text"), CASES)
def test_the_prompts_end_decides_the_split_wherever_the_output_is_cut(signs, start, output, reasoning, text):
    for pieces in [list(output), *([output[:cut], output[cut:]] for cut in range(len(output)))]:
        parser = ReplyParser(ReplyFormat.after(f"assistant\n{start}", dialects_of(signs), Tools()))
        parts = [part for piece in pieces for part in parser.push(piece)] + parser.push("", is_last=True)
        found = ["".join(part.text for part in parts if part.kind is kind) for kind in (Kind.REASONING, Kind.TEXT)]
        assert found == [reasoning, text], pieces


@pytest.mark.parametrize("special", [True, False])
def test_markers_are_found_whatever_kind_of_token_they_are(puppet, special):
    reply = puppet(QWEN, special=special).say("<think>\nHm.\n</think>\n\nYes.<|im_start|>")
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")


def test_stop_strings_apply_to_the_answer_alone(puppet):
    reply = puppet(QWEN).say("<think>One. Two.</think>Three. Four.", stop=".")
    assert (reply.reasoning, reply.text, reply.stop) == ("One. Two.", "Three", ".")


def test_a_raw_prompt_is_not_split(puppet):
    assert puppet(QWEN, special=False).say("<think>a</think>b", prompt="Hi").text == "<think>a</think>b"


@pytest.mark.parametrize(
    ("name", "thinks", "output", "reasoning"),
    [
        ("Qwen-Qwen3-0.6B", True, "<think>\nHm.\n</think>\n\nYes.", "Hm."),
        ("Qwen3.5-4B", True, "Hm.\n</think>\n\nYes.", "Hm."),
        ("Qwen3.5-4B", False, "Yes.", ""),
        ("LFM2.5-8B-A1B", True, "<think>Hm.</think>Yes.", "Hm."),
        ("google-gemma-4-31B-it", True, "<|channel>thought\nHm.\n<channel|>Yes.", "Hm."),
        ("google-gemma-4-31B-it", False, "Yes.", ""),
    ],
)
def test_real_templates(real_puppet, name, thinks, output, reasoning):
    reply = real_puppet(name).say(output, template_variables={"enable_thinking": thinks})
    assert (reply.reasoning, reply.text) == (reasoning, "Yes.")


OPENS_UNLESS_OFF = (
    "{{ messages[0].content }}<think>\n{% if enable_thinking is defined and not enable_thinking %}\n\n</think>\n\n"
    "{% endif %}"
)


@pytest.mark.parametrize(
    ("prefill", "variables", "prompt_end", "reasoning", "text"),
    [
        ({"content": "It is"}, {}, "\n</think>\n\nIt is", "", " a</think>b"),
        ({"content": "Six"}, {"enable_thinking": True}, "Six", " a", "b"),
        ({"content": "<think>\nSix" + " and" * 40}, {}, "Six" + " and" * 40, " a", "b"),
        ({"content": "", "reasoning": "Six"}, {}, "Six", " a", "b"),
        ({"content": "It is", "reasoning": "Six"}, {}, "Six\n</think>\n\nIt is", "", " a</think>b"),
        ({"content": "Six</think>It is"}, {}, "Six</think>It is", "", " a</think>b"),
    ],
)
def test_a_prefill_goes_on_as_what_it_has_begun(puppet, prefill, variables, prompt_end, reasoning, text):
    model = puppet(template=OPENS_UNLESS_OFF, special=False)
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "prefix": True, **prefill}]
    assert model.tokenizer.render_chat(messages, **variables) == f"Hi<think>\n{prompt_end}"
    reply = model.say(" a</think>b", prompt=messages, template_variables=variables)
    assert (reply.reasoning, reply.text) == (reasoning, text)


def test_a_user_cannot_open_the_block(puppet):
    model = puppet(QWEN, template="{{ messages[0].content }}", special=False)
    assert model.say("Yes.", prompt=[{"role": "user", "content": "<think>"}]).text == "Yes."
