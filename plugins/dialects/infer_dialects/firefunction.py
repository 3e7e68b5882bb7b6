"""FireFunction 2: `functools[{"name": "f", "arguments": {"x": 1}}]`."""

from __future__ import annotations

import json
from datetime import datetime

from infer.text.dialects import CallDialect


def _template_variables(tools: object) -> dict[str, object]:
    """The template takes the tools as text, and fails without today's date."""
    functions = json.dumps(tools or [], ensure_ascii=False, indent=2, default=str)
    return {"functions": functions, "datetime": datetime.now().strftime("%b %d %Y")}


FIREFUNCTION = CallDialect(
    name="firefunction",
    recognises=lambda template: "functools[" in template,
    rank=-56,
    opening="functools[",
    closing="]",
    skip_after=("}",),
    starts=(),
    template_variables=_template_variables,
)
