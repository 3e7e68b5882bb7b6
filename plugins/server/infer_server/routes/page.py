"""The chat page."""

from __future__ import annotations

from importlib.resources import files

from fastapi import Response

from infer_server.routing import Router

router = Router(open_paths=("/", "/chat.js", "/chat.css"))

_HEADERS = {
    # Trusted types make the browser refuse any string as markup, so text stays text even if the script is wrong.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> Response:
    return _file("index.html", "text/html")


@router.get("/chat.js")
async def script() -> Response:
    return _file("chat.js", "text/javascript")


@router.get("/chat.css")
async def style() -> Response:
    return _file("chat.css", "text/css")


def _file(name: str, kind: str) -> Response:
    return Response((files("infer_server") / "page" / name).read_bytes(), headers=_HEADERS, media_type=kind)
