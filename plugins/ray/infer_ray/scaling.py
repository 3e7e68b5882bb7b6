"""Changes to a pool while it serves."""

from __future__ import annotations

import asyncio

from infer.cli.choice import ModelChoice
from infer_ray.member import Member
from infer_ray.pool import Pool
from infer_ray.recipe import Recipe
from infer_ray.site import Site
from infer_server.problems import Problem
from infer_server.residents import varied
from infer_server.service import Variant


class Scaling:
    """One change is made at a time."""

    def __init__(self, pool: Pool, site: Site, choice: ModelChoice, usual: Recipe, patience: float) -> None:
        self._pool, self._site, self._choice, self._usual, self._patience = pool, site, choice, usual, patience
        self._turn = asyncio.Lock()

    async def resize(self, count: int) -> None:
        """Those that have failed are replaced. Of the rest, those that are not ready go first, and then the newest."""
        async with self._turn:
            failed = [member for member in self._pool.members if member.state == "failed"]
            rest = sorted((member for member in self._pool.members if member not in failed), key=_seniority)
            await self._pool.grow([self._usual] * (count - len(rest)))
            await self._pool.shrink([*failed, *rest[count:]], self._patience)

    async def add(self, variant: Variant) -> None:
        async with self._turn:
            choices, share = [varied(self._choice, variant)], None if self._usual.gpus else self._usual.cpus
            await self._pool.grow(await asyncio.to_thread(self._site.recipes, choices, leaves_room=True, share=share))

    async def remove(self, id: int) -> None:
        async with self._turn:
            name, members = self._pool.name, {member.id: member for member in self._pool.members}
            if id not in members:
                raise Problem(404, f"{name} has no replica {id}. Choose from: {', '.join(map(str, members))}.")
            if all(member.state == "failed" for other, member in members.items() if other != id):
                raise Problem(
                    409, f"replica {id} is the last of {name} that can serve. Add another first, or unload the model."
                )
            await self._pool.shrink([members[id]], self._patience)


def _seniority(member: Member) -> tuple[bool, int]:
    return member.state != "ready", member.id
