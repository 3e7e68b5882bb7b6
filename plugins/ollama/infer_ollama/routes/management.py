"""`/api/pull` and `/api/delete`, which the server's owner must allow, and the routes that are always refused."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from fastapi import Response
from fastapi.responses import StreamingResponse

from infer.serving import PullProgress
from infer_ollama.routes.listing import NamedBody
from infer_ollama.routes.wire import NDJSON, error_body
from infer_server.api import ApiError, ApiRequest, CurrentRequest, Ignored, Json, Router, json_line, json_response

router = Router(error_format=error_body)

_SUCCESS = {"status": "success"}
_USE_ALIAS = "Give a model another name, system text or defaults with `infer alias`."


class PullBody(NamedBody):
    """The body of `/api/pull`."""

    stream: bool = True
    insecure: Ignored = None
    username: Ignored = None
    password: Ignored = None


@router.post("/api/pull")
async def pull(request: CurrentRequest) -> Response:
    body = await request.read(PullBody)
    download = request.models.pull(body.model_name())
    if body.stream:
        return StreamingResponse(_progress_lines(request, download), 200, {"X-Accel-Buffering": "no"}, NDJSON)
    async with aclosing(download):
        async for _ in download:
            pass
    return json_response(_SUCCESS)


async def _progress_lines(request: ApiRequest, download: AsyncGenerator[PullProgress, None]) -> AsyncIterator[bytes]:
    yield json_line({"status": "pulling manifest"})
    try:
        async with aclosing(download):
            async for progress in download:
                yield json_line(_progress_line(progress))
    except Exception as error:  # The status has been sent, so the stream itself must report it.
        yield json_line(error_body(request.fail_stream(error)))
    else:
        yield json_line(_SUCCESS)


def _progress_line(progress: PullProgress) -> Json:
    """Clients keep a bar for each digest, and expect that prefix. The hub knows a small file by another hash."""
    return {
        "status": f"pulling {progress.file}",
        "digest": f"sha256:{progress.digest}",
        "total": progress.total,
        "completed": progress.completed,
    }


@router.delete("/api/delete")
async def delete(request: CurrentRequest) -> Response:
    body = await request.read(NamedBody)
    await request.models.remove(body.model_name())
    return Response()


@router.post("/api/create")
async def create() -> Response:
    raise ApiError(400, f"this server does not create models. {_USE_ALIAS}")


@router.post("/api/copy")
async def copy() -> Response:
    raise ApiError(400, f"this server does not copy models. {_USE_ALIAS}")


@router.post("/api/push")
async def push() -> Response:
    raise ApiError(400, "this server does not upload models. Use `ollama push`, or `hf upload`.")


@router.head("/api/blobs/{digest}")
async def find_blob(digest: str) -> Response:
    raise ApiError(404, "this server keeps no blobs.")


@router.post("/api/blobs/{digest}")
async def create_blob(digest: str) -> Response:
    raise ApiError(400, "this server takes no files. Put the file on its machine, and name it with `infer alias`.")
