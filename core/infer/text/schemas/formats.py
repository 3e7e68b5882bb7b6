"""The string formats of JSON Schema, pydantic and Zod, each as a pattern for the whole string.

Where validators differ, as on a leap second or the year 0, a pattern keeps to what they all take.
"""

from __future__ import annotations

import zoneinfo
from functools import cache

_HEX = "[0-9a-fA-F]"

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{_CLOCK})"
_COUNT = r"\d{1,6}"
_HOURS = f"T(?:{_COUNT}H(?:{_COUNT}M(?:{_COUNT}S)?)?|{_COUNT}M(?:{_COUNT}S)?|{_COUNT}S)"
_DAYS = r"(?:\d{1,6}Y(?:\d{1,6}M(?:\d{1,6}D)?)?|\d{1,6}M(?:\d{1,6}D)?|\d{1,8}D)"
_DURATION = rf"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|\d{{1,6}}W)"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(least: int, most: int) -> str:
    """So many of an IPv6 address's groups, with colons between them."""
    return f"(?:{_GROUP}(?::{_GROUP}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}" if most else ""


_SHORTENED = "|".join(f"{_groups(before, before)}::{_groups(0, 7 - before)}" for before in range(8))
_IPV6 = f"(?:{_groups(8, 8)}|{_SHORTENED}|::(?:ffff:)?{_IPV4})"
_IPV4_INTERFACE = rf"{_IPV4}(?:/(?:3[0-2]|[12]?\d))?"
_IPV6_INTERFACE = rf"{_IPV6}(?:/(?:12[0-8]|1[01]\d|[1-9]?\d))?"


def _ipv4_network(prefix: int) -> str:
    """An address whose bits after the prefix are zero."""
    octets, bits = divmod(prefix, 8)
    partial = "(?:" + "|".join(map(str, range(0, 256, 256 >> bits))) + ")"
    return r"\.".join([*[_OCTET] * octets, partial, "0", "0", "0"][:4]) + f"/{prefix}"


def _ipv6_network(groups: int) -> str:
    """An address of so many groups and then zeros, with each prefix that leaves out only zeros."""
    if not groups:
        return r"::/(?:12[0-8]|1[01]\d|[1-9]?\d)"
    start = f"(?:{_GROUP}:){{{groups - 1}}}"
    lasts = {0: _GROUP, 4: f"{_HEX}{{0,3}}0", 8: f"{_HEX}{{0,2}}00", 12: f"{_HEX}?000"}
    lasts |= {13: "[02468aceACE]000", 6: f"{_HEX}{{0,2}}[048cC]0", 9: f"{_HEX}?[02468aceACE]00"}
    options = []
    for zeros, last in lasts.items():
        prefixes = "|".join(map(str, range(16 * groups - zeros, 16 * groups if zeros else 129)))
        options.append(f"{last}::/(?:{prefixes})")
    return f"{start}(?:{'|'.join(options)})"


_IPV4_NETWORK = "|".join([_IPV4, *map(_ipv4_network, range(33))])
_IPV6_NETWORK = "|".join([f"{_IPV6}(?:/128)?", *map(_ipv6_network, range(8))])

_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = "[A-Za-z0-9_'+-]*[A-Za-z0-9_+-]"
_EMAIL = rf"{_ATOM}(?:\.{_ATOM})*@(?:{_LABEL}\.)+[A-Za-z]{{2,63}}"

_SCHEME = "[A-Za-z][A-Za-z0-9+.-]*"
_NAME = rf"(?:[\w.~!$&'()*+,;=-]|%{_HEX}{{2}})"
_SEGMENT = rf"(?:[\w.~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_HOST = rf"(?:[\w.-]+|\[{_IPV6}\])(?::(?:[1-5]?\d{{1,4}}|6[0-4]\d{{3}}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))?"
_USER = f"(?:(?:{_NAME}|:)*@)?"
_PATH = f"(?:/{_SEGMENT}*)*"
_QUERY = rf"(?:\?(?:{_SEGMENT}|[/?])*)?(?:#(?:{_SEGMENT}|[/?])*)?"
_ROOTED = f"/(?:{_SEGMENT}+{_PATH})?"
_URI = f"{_SCHEME}:(?://{_USER}{_HOST}{_PATH}|///?{_ROOTED}|{_ROOTED}|{_SEGMENT}+{_PATH}){_QUERY}"
_URI_REFERENCE = f"{_URI}|(?://{_USER}{_HOST}{_PATH}|{_ROOTED}|(?:{_NAME}|@)+{_PATH})?{_QUERY}"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_REGEX_ATOM = r"(?:[^\\^$.|?*+()\[\]{}]|\.|\\[dwsDWS\\^$.|?*+()\[\]{}/])"
_REGEX_CLASS = r"\[\^?(?:a-[f-z]|A-[F-Z]|[01]-9|\\[dws.-]|[\w .,:;/@%+*#!?$=()])+-?\]"
_REGEX_COUNT = r"(?:[*+?]\??|\{\d{1,3},?\}|\{(?:[01],[1-9]|\d,(?:9|[1-9]\d{1,2})|2,[2-8]|3,[3-8]|4,[4-8])\})?"
_REGEX_FLAT = rf"(?:(?:{_REGEX_ATOM}|{_REGEX_CLASS}){_REGEX_COUNT}|[|^$]|\\b)"
_REGEX = rf"(?:{_REGEX_FLAT}|\((?:\?:)?{_REGEX_FLAT}*\){_REGEX_COUNT})*"
"""Expressions whose groups do not nest. No pattern can describe them all."""

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "hostname": _HOSTNAME,
    "idn-hostname": _HOSTNAME,
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "name-email": rf"{_EMAIL}|\w+(?: \w+)* <{_EMAIL}>",
    "uri": _URI,
    "iri": _URI,
    "url": _URI,
    "uri-reference": _URI_REFERENCE,
    "iri-reference": _URI_REFERENCE,
    "multi-host-uri": f"{_SCHEME}://{_USER}{_HOST}(?:,{_HOST})*{_PATH}{_QUERY}",
    "uri-template": rf"(?:[\w.~!$&()*+,;=:@/?#-]|%{_HEX}{{2}}|\{{[+#./;?&]?\w+\*?(?:,\w+\*?)*\}})*",
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
    "relative-json-pointer": r"(?:0|[1-9]\d*)(?:#|(?:/(?:[^~/]|~[01])*)*)",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "byte": _base64("[A-Za-z0-9+/]"),
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64(r"[\w-]"),
    "jwt": r"eyJ[\w-]+\.[\w-]+\.[\w-]*",
    "fraction": r"-?\d+(?:/[1-9]\d*|\.\d+)?",
    "decimal": r"-?\d+(?:\.\d+)?",
    "regex": _REGEX,
}

WIDER_FORMATS = {
    "base64url": r"(?:[\w-]{4})*(?:[\w-][AQgw](?:==)?|[\w-]{2}[AEIMQUYcgkosw048]=?)?",
    "duration": r"P(?:\d+W|(?=\d|T\d)(?:\d+Y)?(?:\d+M)?(?:\d+D)?(?:T(?=\d)(?:\d+H)?(?:\d+M)?(?:\d+(?:\.\d+)?S)?)?)",
}
"""What any validator takes. These hold beside a pattern, by which a schema says what its own validator does."""

FREE_FORMATS = frozenset({"binary", "password", "path", "file-path", "directory-path", "unknown"})
"""These say what a string is for, and nothing of how it is written."""


@cache
def time_zones() -> list[str]:
    """The values of pydantic's format `zoneinfo`: the zones that this machine knows."""
    return sorted(zoneinfo.available_timezones() - {"localtime", "Factory"} | {"UTC"})
