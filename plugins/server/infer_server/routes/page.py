"""The chat page's files. They need no key, since the page itself asks for it."""

from __future__ import annotations

from importlib.resources import files
from pathlib import PurePosixPath

from fastapi import Response

from infer_server.errors import ApiError
from infer_server.routing import Router

router = Router(open_paths=("/", "/page/{name:path}"))

_FOLDER = files("infer_server") / "page"
_FILES = {
    **{file.name: file for file in _FOLDER.iterdir() if file.is_file()},
    **{f"vendor/{file.name}": file for file in (_FOLDER / "vendor").iterdir()},
}
"""A request's name is only looked up here, and is never part of a path."""
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".mjs": "text/javascript"}
_HEADERS = {
    # Trusted types make the browser refuse any string as markup, so text stays text even if a script is wrong.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # A browser would otherwise look up the host of each link in an answer.
    "Cache-Control": "no-cache",
}


@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> Response:
    return await page_file("index.html")


@router.get("/page/{name:path}")
async def page_file(name: str) -> Response:
    if name not in _FILES:
        raise ApiError(404, f"the chat page has no file {name!r:.200}. The page is at /.")
    media_type = _MEDIA_TYPES.get(PurePosixPath(name).suffix, "text/plain")
    return Response(_FILES[name].read_bytes(), headers=_HEADERS, media_type=media_type)
