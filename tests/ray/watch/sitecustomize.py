"""Every Python process of these tests starts with this. It stops, and writes down, whatever would leave loopback."""

import os
import sys

_HERE = (None, "localhost", "127.0.0.1", "::1")


def _audit(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto"):
        is_allowed = not isinstance(arguments[1], tuple) or arguments[1][0] in _HERE
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        is_allowed = arguments[0] in _HERE
    else:  # That is Ray looking for a TPU. It would ask a metadata service about one.
        is_allowed = event != "glob.glob" or arguments[0] != "/dev/accel*"
    if not is_allowed:
        with open(os.environ["INFER_TEST_STRAYS"], "a") as strays:
            print(sys.argv[:1], event, arguments, file=strays)
        raise PermissionError(f"{event} is not for tests")


sys.addaudithook(_audit)
