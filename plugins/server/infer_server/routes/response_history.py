"""The conversation of a request to OpenAI's responses API: what it takes from the store, and what it leaves there."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, TypeAdapter
from pydantic_core import to_json

from infer_server.errors import ApiError, Json
from infer_server.request import ApiRequest
from infer_server.response_store import StoredResponse, Turn
from infer_server.routes.response_items import AnyItem, Reference, WholeItem

_ITEMS = TypeAdapter(list[Annotated[WholeItem, Field(discriminator="type")]])
_EMPTY_ANSWER = {"type": "message", "role": "assistant", "content": ""}
_ADVICE = "It may have been deleted or evicted, or belong to another key, user or cache scope."


class History:
    """A request's items, after those of the response that it continues. Making one parses them all, so it may be slow.

    Instructions and tools are no items, and so are not carried over.
    """

    def __init__(self, request: ApiRequest, previous_id: str | None, given: Sequence[AnyItem]) -> None:
        self._store = request.responses
        self._owner = request.owner
        self._scope = request.cache_scope
        self._previous = self._turn_of(previous_id) if previous_id else None
        self._own = [self._referenced(item.id) if isinstance(item, Reference) else item for item in given]
        turns = self._previous.conversation() if self._previous else []
        self.items = [item for turn in turns for item in _ITEMS.validate_python(json.loads(turn))] + self._own

    def save(self, response: Json) -> bool:
        """Store the finished response to the request, and say whether there was room for it."""
        # A call that has broken off has no valid arguments, and what the model wrote of it follows as text.
        output = [item for item in response["output"] if "call_id" not in item or item["status"] == "completed"]
        given = [item.model_dump(by_alias=True, exclude_unset=True) for item in self._own]
        turn = Turn(to_json([*given, *(output or [_EMPTY_ANSWER])]), self._previous)
        item_ids = [item["id"] for item in response["output"]]
        body = to_json(response, inf_nan_mode="null")
        return self._store.add(StoredResponse(response["id"], self._owner, self._scope, body, item_ids, turn))

    def _turn_of(self, id: str) -> Turn:
        response = self._store.get(id, self._owner)
        if response is None or response.scope != self._scope:
            message = f"Previous response with id {id!r:.200} not found. {_ADVICE} Send the whole conversation."
            raise ApiError(400, message, "previous_response_not_found", "previous_response_id")
        return response.turn

    def _referenced(self, id: str) -> WholeItem:
        response = self._store.with_item(id, self._owner)
        if response is None or response.scope != self._scope:
            message = f"Item with id {id!r:.200} not found. {_ADVICE} Send the item in place of an item_reference."
            raise ApiError(400, message, param="input")
        (item,) = _ITEMS.validate_python([each for each in json.loads(response.body)["output"] if each["id"] == id])
        return item
