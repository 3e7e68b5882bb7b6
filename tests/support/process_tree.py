"""Processes and their sockets, from Linux's /proc."""

import ipaddress
import os
import struct
from contextlib import suppress
from pathlib import Path


def _stat(pid):
    """Its state and its parent."""
    with suppress(OSError):
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
        return state, int(parent)
    return "X", 0


def is_alive(pid):
    return _stat(pid)[0] not in "XZ"


def family(pid):
    """It, and all that descend from it."""
    parents, found = {int(name): _stat(name)[1] for name in os.listdir("/proc") if name.isdigit()}, [pid]
    for member in found:
        found += [child for child, parent in parents.items() if parent == member]
    return found


def words(pid, file):
    """Of `cmdline` or `environ`."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/{file}").read_text(errors="replace").split("\0")
    return []


def local_addresses(pids):
    """Those that their TCP and UDP sockets are bound to."""
    links = {os.path.realpath(file).rpartition("/")[2] for pid in pids for file in Path(f"/proc/{pid}/fd").glob("*")}
    tables = (table for kind in ("tcp", "udp") for table in Path("/proc/net").glob(f"{kind}*"))
    for row in (line.split() for table in tables for line in table.read_text().splitlines()[1:]):
        if f"socket:[{row[9]}]" in links:
            digits = row[1].partition(":")[0]
            packed = b"".join(struct.pack("=I", int(digits[i : i + 8], 16)) for i in range(0, len(digits), 8))
            address = ipaddress.ip_address(packed)
            yield getattr(address, "ipv4_mapped", None) or address
