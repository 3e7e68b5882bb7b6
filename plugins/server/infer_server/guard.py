"""What every request passes through: who may ask, how much, and for as long as they stay."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
import time
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from infer_server.config import Config
from infer_server.exchange import json_response
from infer_server.metrics import Metrics
from infer_server.problems import Problem
from infer_server.uploads import Turns, Upload

_OPEN = ("/", "/chat.js", "/chat.css", "/health")
"""These need no key. The page asks for it."""
_HUNG_UP = 499  # As nginx counts it.


class Guard:
    def __init__(self, app: ASGIApp, config: Config, metrics: Metrics) -> None:
        self._app, self._config, self._metrics = app, config, metrics
        self._hosts = {name.lower() for name in config.hosts}
        self._turns = Turns()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, answer, started = Request(scope, receive), _Answer(send), time.perf_counter()
        request.state.upload = upload = Upload(self._turns)
        try:
            self._check_site(request.headers)
            request.state.key = "" if scope["path"] in _OPEN else self._checked_key(request.headers)
            await upload.receive(request, self._config.max_body)
            await self._run_until_hung_up(scope, receive, answer)
        except ClientDisconnect:
            pass
        except Exception as error:
            if answer.status:
                raise
            problem = Problem.of(error)
            is_anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers
            body = problem.for_anthropic() if is_anthropic else problem.for_openai()
            await json_response(body, problem.status, problem.headers)(scope, receive, answer)
        finally:
            asyncio.get_running_loop().call_soon(upload.close)  # By then these frames have let go too.
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.count_request(route, answer.status if answer.is_whole else _HUNG_UP, started)

    def _check_site(self, headers: Headers) -> None:
        """Any web page can send requests here, or point its own name at this address and read the answers too."""
        host, origin = headers.get("host", ""), headers.get("origin")
        name = _name_in(f"//{host}")
        if not (name == "localhost" or _is_address(name) or self._hosts & {name, "*"}):
            raise Problem(403, f"this server does not answer to {host!r:.200}. Start it with --allow-host NAME.")
        if origin is not None and origin.partition("://")[2] != host:
            # A proxy in front may have replaced the Host header.
            name = _name_in(origin)
            if name == "localhost" or _is_address(name) or name not in self._hosts:
                raise Problem(403, f"pages from {origin!r:.200} may not use this server. Call it from a program.")

    def _checked_key(self, headers: Headers) -> str:
        """The client's key. A server that has none takes any, and still keeps their cached prompts apart."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if self._config.api_key is None:
            return " ".join(sorted(set(offered))).strip()
        key = self._config.api_key.strip()  # No header can have white space at its ends.
        if not any(hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in offered):
            advice = "Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise Problem(401, f"the API key is missing or wrong. {advice}", "invalid_api_key")
        return key

    async def _run_until_hung_up(self, scope: Scope, receive: Receive, answer: _Answer) -> None:
        """The route is cancelled when its client leaves, whatever it is doing. After the body, that is all to hear."""
        work, hung_up = asyncio.ensure_future(self._app(scope, _silence, answer)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, hung_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hung_up.cancel()
            if not answer.is_whole:
                work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()


class _Answer:
    """Sends, and remembers how far it got."""

    def __init__(self, send: Send) -> None:
        self._send, self.status, self.is_whole = send, 0, False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
        elif not message.get("more_body"):
            self.is_whole = True
        await self._send(message)


async def _silence() -> Message:
    return await asyncio.Future[Message]()


def _name_in(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
