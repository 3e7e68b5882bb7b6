"""Models slip into each other's notations, so the common dialects read all of them between their own markers."""

from __future__ import annotations

from functools import partial

from infer.text.dialects import CallDialect, CallWriter, Reading, Scanner, read_json
from infer_dialects.notations.brackets import GEMMA_CALL, GEMMA_QUOTE, read_gemma, read_python
from infer_dialects.notations.tags import FUNCTION_END, FUNCTION_TAG, read_tags

PYTHON_TAG = "<|python_tag|>"


def read_any(scanner: Scanner, call: CallWriter) -> Reading[None]:
    if (yield from scanner.sees("{")):
        yield from read_json(scanner, call, GEMMA_QUOTE)
    elif (yield from scanner.sees(FUNCTION_TAG)):
        yield from read_tags(scanner, call)
    elif (yield from scanner.sees(GEMMA_CALL)):
        yield from read_gemma(scanner, call)
    else:
        yield from read_python(scanner, call)


lenient_dialect = partial(
    CallDialect,
    read=read_any,
    skip_before=(PYTHON_TAG, *CallDialect.skip_before),
    skip_after=(*CallDialect.skip_after, FUNCTION_END),
    unmistakable_start=FUNCTION_TAG,
)
"""Makes a `CallDialect` that reads any of the notations."""
