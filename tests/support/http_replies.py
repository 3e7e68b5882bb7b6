"""What a server answered, for tests that hold their own connections so that they can hang up."""

import json
from contextlib import closing
from types import SimpleNamespace


def receive(connection):
    with closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
    parsed = json.loads(text) if response.headers["Content-Type"] == "application/json" else None
    return SimpleNamespace(status=response.status, headers=response.headers, text=text, json=parsed)
