"""A chat as the model takes it. Each API's own terms are put in these."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from infer_server.problems import Json, Problem

ANY_OBJECT: Json = {"type": "object"}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def tool_named(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def allowed(tools: Sequence[Json], names: Sequence[str]) -> list[Json]:
    """Those that a `tool_choice` allows. The model is not shown the others."""
    if stray := set(names) - {each["function"]["name"] for each in tools}:
        raise Problem(
            400, f"tool_choice allows {min(stray)!r:.80}, which is not in tools. Add it.", param="tool_choice"
        )
    return [each for each in tools if each["function"]["name"] in names]


def tool_call(id: str | None, name: str, arguments: str) -> Json:
    return ({"id": id} if id else {}) | {"type": "function", "function": {"name": name, "arguments": arguments}}


def effort_variables(effort: str | None) -> Json:
    """What templates call it. Most know only whether to think."""
    if effort is None:
        return {}
    return {"enable_thinking": False} if effort == "none" else {"enable_thinking": True, "reasoning_effort": effort}
