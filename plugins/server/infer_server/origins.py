"""The origins whose pages may call the server from a browser, and the CORS headers that tell the browser so."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from infer.errors import UsageError

_ORIGIN = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]*)://"
    r"(?P<host>\*?|(\*\.)?[\w.-]+|\[[0-9a-f:.]+\])"
    r"(:(?P<port>\*|[0-9]{1,5}))?(/\*?)?"
)
_DEFAULT_PORTS = {"http": "80", "https": "443"}
_ANY_PORT = r"(:[0-9]+)?"
_PREFLIGHT_CACHE_S = 600


class AllowedOrigins:
    """The values of `--allow-origin`. Making one raises `UsageError` for a value that no browser could send."""

    def __init__(self, given: Iterable[str]) -> None:
        origins = [origin.strip().lower() for value in given for origin in value.strip(", ").split(",")]
        self.allows_any_site = "*" in origins or "null" in origins
        """Any site can make a sandboxed frame, whose origin is `null`."""
        self._patterns = [re.compile(_pattern(origin), re.IGNORECASE | re.ASCII) for origin in origins]

    def allows(self, origin: str | None) -> bool:
        return origin is not None and any(pattern.fullmatch(origin) for pattern in self._patterns)

    def response_headers(self, origin: str | None) -> dict[str, str]:
        """What every response gets. A cache must know that it depends on the origin, even where there was none."""
        headers = {"Vary": "Origin"} if self._patterns else {}
        if origin is not None and self.allows(origin):
            headers["Access-Control-Allow-Origin"] = origin
            headers["Access-Control-Expose-Headers"] = "Retry-After, WWW-Authenticate"
        return headers


def preflight_headers(asked: Mapping[str, str]) -> dict[str, str]:
    """Grant an allowed origin what it asks for. Each SDK has headers of its own, so no list of them would do."""
    headers = {
        "Access-Control-Allow-Methods": asked["access-control-request-method"],
        "Access-Control-Max-Age": str(_PREFLIGHT_CACHE_S),
        "Vary": "Access-Control-Request-Method, Access-Control-Request-Headers",
    }
    if "access-control-request-headers" in asked:
        headers["Access-Control-Allow-Headers"] = asked["access-control-request-headers"]
    if "access-control-request-private-network" in asked:  # Chrome asks before a public page may reach loopback.
        headers["Access-Control-Allow-Private-Network"] = "true"
    return headers


def _pattern(origin: str) -> str:
    """A regular expression for an origin as a person types it, which matches it as a browser sends it."""
    if origin == "*":
        return ".*"
    if origin == "null":
        return origin
    parts = _ORIGIN.fullmatch(origin)
    if parts is None:
        raise _not_an_origin(origin)
    scheme, host, port = parts.group("scheme", "host", "port")
    if host in ("", "*"):
        host_pattern = r"([^/:@]*|\[[0-9a-f:.]+\])"
        port = port or "*"
    else:
        subdomains = r"[\w.-]+\." if host.startswith("*.") else ""
        try:
            host_pattern = subdomains + re.escape(host.removeprefix("*.").encode("idna").decode())
        except UnicodeError:
            raise _not_an_origin(origin) from None
    if port == "*":
        port_pattern = _ANY_PORT
    elif port in (None, _DEFAULT_PORTS.get(scheme)):
        port_pattern = ""
    else:
        port_pattern = f":{port}"
    return f"{re.escape(scheme)}://{host_pattern}{port_pattern}/?"


def _not_an_origin(origin: str) -> UsageError:
    return UsageError(
        f"--allow-origin cannot be {origin!r:.200}. Give a scheme and a host with no path, such as "
        "http://localhost:3000. A * may stand for the host, the port, or the subdomains as in https://*.example.com."
    )
