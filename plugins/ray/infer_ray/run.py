"""A request's tasks, which move to another replica if theirs is lost before the client has seen any of them."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence

from infer import Completion
from infer_ray.faults import Lost
from infer_ray.link import Link, Ticket
from infer_ray.marks import marks_of
from infer_ray.pool import Pool
from infer_server.service import News, Task


class PooledRun:
    prompt_tokens: Sequence[int]
    _ticket: Ticket

    def __init__(self, pool: Pool, tasks: Sequence[Task]) -> None:
        self._pool, self._unfinished, self._tried = pool, dict(enumerate(tasks)), 0
        self._marks = marks_of(tasks[0].prompt, tasks[0].options.get("tools"))

    async def prepare(self) -> None:
        self.prompt_tokens = await self._pool.attempt(self._marks, self._place)

    async def news(self, *, with_deltas: bool) -> AsyncIterator[Sequence[News]]:
        shown = set[int]()
        while self._unfinished:
            indices = list(self._unfinished)
            try:
                await self._ticket.start(with_deltas=with_deltas)
                while self._unfinished:
                    news = [(indices[place], part) for place, part in await self._ticket.news()]
                    for index, part in news:
                        shown.add(index)
                        if isinstance(part, Completion):
                            del self._unfinished[index]
                    yield news
            except Lost as error:
                self.close()
                if shown & self._unfinished.keys():
                    raise Lost(f"a replica of {self._pool.name} was lost in mid-reply: {error}. Ask again.") from None
                self._pool.check_tries(self._tried, error)
                await self._pool.attempt(self._marks, self._place)
        self.close()  # A client that reads slowly is no load on the replica.

    def close(self) -> None:
        self._ticket.close()

    async def _place(self, link: Link) -> list[int]:
        self._ticket, self._tried = Ticket(link, list(self._unfinished.values())), self._tried + 1
        try:
            return await self._ticket.prompt_tokens()
        except BaseException:
            self.close()
            raise
