"""Llama 3.1 and later: `{"name": "f", "parameters": {"x": 1}}` in place of the answer, with no markers."""

from infer_dialects.notations.lenient import PYTHON_TAG, lenient_dialect

LLAMA3 = lenient_dialect(
    name="llama3",
    recognises=lambda template: "<|start_header_id|>" in template and '"parameters":' in template,
    rank=-90,
    opening="",
    closing="",
    arguments_key="parameters",
    starts=(PYTHON_TAG, "{"),
    other_markers=(PYTHON_TAG,),
)
