"""The middleware that every request passes through."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from infer_server.config import Config
from infer_server.errors import ApiError, Json
from infer_server.metrics import Metrics
from infer_server.origins import AllowedOrigins, preflight_headers
from infer_server.request import json_response
from infer_server.request_log import RequestLog, RequestRecord
from infer_server.routing import RouteTable
from infer_server.uploads import Upload, UploadLimiter

_CLIENT_CLOSED_REQUEST = 499  # As nginx counts it.


class Guard:
    """Checks a request's host, origin, key and size, cancels its route if the client leaves, and reports its end."""

    def __init__(self, app: ASGIApp, config: Config, metrics: Metrics, table: RouteTable) -> None:
        self._app = app
        self._config = config
        self._metrics = metrics
        self._table = table
        self._hosts = {name.lower() for name in config.hosts}
        self._origins = AllowedOrigins(config.origins)
        self._limiter = UploadLimiter()
        self._log = RequestLog()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        record = RequestRecord()
        request.state.record = record
        sender = _TrackingSender(send, self._origins.response_headers(request.headers.get("origin")))
        try:
            await self._answer(request, sender)
        finally:
            route = self._table.declared_path(request.method, scope["path"]) or "other"
            status = sender.status if sender.is_complete else _CLIENT_CLOSED_REQUEST
            self._metrics.count_request(route, status, record.started)
            if self._config.log_requests:
                self._log.write(request.method, route, status, record)

    async def _answer(self, request: Request, sender: _TrackingSender) -> None:
        scope = request.scope
        receive = request.receive
        upload = Upload(self._limiter)
        request.state.upload = upload
        try:
            self._check_host_and_origin(request.headers)
            if self._is_allowed_preflight(request):  # A browser sends no key with one.
                await Response(status_code=204, headers=preflight_headers(request.headers))(scope, receive, sender)
                return
            is_open = self._table.is_open(request.method, scope["path"])
            request.state.key = "" if is_open else self._checked_key(request.headers)
            await upload.receive(request, self._config.max_body)
            await self._run_until_disconnect(scope, receive, sender, upload)
        except ClientDisconnect:
            pass
        except Exception as cause:
            if sender.status:
                raise
            error = ApiError.of(cause)
            await json_response(self._error_body(request, error), error.status, error.headers)(scope, receive, sender)
        finally:
            asyncio.get_running_loop().call_soon(upload.close)  # By then these frames have let go of the body too.

    def _is_allowed_preflight(self, request: Request) -> bool:
        is_preflight = request.method == "OPTIONS" and "access-control-request-method" in request.headers
        return is_preflight and self._origins.allows(request.headers.get("origin"))

    def _error_body(self, request: Request, error: ApiError) -> Json:
        path = request.scope["path"]
        error_format = self._table.error_format(request.method, path)
        if error_format:
            return error_format(error)
        # Anthropic's clients also call paths that OpenAI's API has, and paths that have no route.
        if path.startswith("/v1/messages") or "anthropic-version" in request.headers:
            return error.anthropic_body()
        return error.openai_body()

    def _check_host_and_origin(self, headers: Headers) -> None:
        """Any web page can send requests here, or point its own name at this address and read the answers too."""
        host = headers.get("host", "")
        name = _hostname(f"//{host}")
        if not (name == "localhost" or _is_ip_address(name) or self._hosts & {name, "*"}):
            raise ApiError(403, f"this server does not answer to {host!r:.200}. Start it with --allow-host NAME.")
        origin = headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host and not self._origins.allows(origin):
            # A proxy in front may have replaced the Host header.
            name = _hostname(origin)
            if name == "localhost" or _is_ip_address(name) or name not in self._hosts:
                advice = "Start it with --allow-origin ORIGIN."
                raise ApiError(403, f"pages from {origin!r:.200} may not use this server. {advice}")

    def _checked_key(self, headers: Headers) -> str:
        """The client's key. A server that has none takes any, and still keeps their cached prompts apart."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if self._config.api_key is None:
            return " ".join(sorted(set(offered))).strip()
        key = self._config.api_key.strip()  # No header can have white space at its ends.
        if not any(hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in offered):
            advice = "Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise ApiError(401, f"the API key is missing or wrong. {advice}", "invalid_api_key")
        return key

    async def _run_until_disconnect(
        self, scope: Scope, receive: Receive, sender: _TrackingSender, upload: Upload
    ) -> None:
        """Run the route, and cancel it when its client leaves, whatever it is doing."""
        route = asyncio.ensure_future(self._app(scope, upload.replay, sender))
        disconnect = asyncio.ensure_future(receive())  # After the body, no other message can come.
        try:
            await asyncio.wait([route, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            if not sender.is_complete:
                route.cancel()
            await asyncio.wait([route])
        if not route.cancelled():
            route.result()


class _TrackingSender:
    """An ASGI `send` that adds some headers to the response, and remembers how far it has got."""

    def __init__(self, send: Send, headers: Mapping[str, str]) -> None:
        self._send = send
        self._headers = headers
        self.status = 0
        self.is_complete = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message = {"headers": [], **message}
            headers = MutableHeaders(scope=message)
            for name, value in self._headers.items():
                headers.append(name, value)
        elif not message.get("more_body"):
            self.is_complete = True
        await self._send(message)


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
