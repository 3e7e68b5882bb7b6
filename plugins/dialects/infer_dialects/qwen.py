"""Qwen3.5, Qwen3-Coder, Nemotron 3 and LFM3: `<tool_call><function=f><parameter=x>1</parameter></function>…`."""

from infer_dialects.notations.lenient import lenient_dialect
from infer_dialects.notations.tags import FUNCTION_TAG

QWEN_TAGS = lenient_dialect(
    name="qwen-tags",
    recognises=lambda template: all(sign in template for sign in ("<tool_call>", FUNCTION_TAG, "<parameter=")),
    rank=-20,
    opening="<tool_call>",
    closing="</tool_call>",
    padding="\n",
    starts=(FUNCTION_TAG, "{"),
)
