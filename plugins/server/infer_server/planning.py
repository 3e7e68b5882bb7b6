"""Works out the memory of a model that loads on demand, and loads it within that. All of this blocks."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from infer import InferError
from infer.buffers import OutOfMemory
from infer.serving import Allowance, SharedMemory
from infer_server.catalog import Recipe
from infer_server.errors import ApiError, without_paths
from infer_server.local import adapter_over, load_and_warm_up
from infer_server.protocols import Offer
from infer_server.runner import LocalRunner

log = logging.getLogger("infer")


@dataclass(frozen=True)
class Plan:
    """A recipe with its allowance of memory. It is what `residency` knows as a `Need`."""

    recipe: Recipe
    allowance: Allowance

    @property
    def name(self) -> str:
        return self.recipe.offer.name

    @property
    def device(self) -> str:
        return self.allowance.device

    @property
    def nbytes(self) -> int:
        return self.allowance.nbytes

    @property
    def capacity(self) -> int:
        return self.allowance.capacity


def plan_for(recipe: Recipe, memory: SharedMemory) -> Plan:
    """This reads no weights. It raises an `InferError` if the model cannot run, or could never fit."""
    adapters = [adapter.source for adapter in recipe.adapters if adapter.source]
    return Plan(recipe, memory.allowance(recipe.choice.source(), *recipe.choice.trace(), adapters))


def plan_for_request(recipe: Recipe, memory: SharedMemory) -> Plan:
    """A model that could never fit is a 400, since asking again would not help."""
    with _failing_as(recipe.offer, out_of_memory=400):
        return plan_for(recipe, memory)


def load_base(plan: Plan) -> LocalRunner:
    choice = plan.recipe.choice
    within_allowance = replace(choice, settings={**choice.settings, "memory_limit": plan.allowance.memory_limit})
    with _failing_as(plan.recipe.offer):
        return LocalRunner(plan.name, load_and_warm_up(within_allowance), hidden_path=plan.recipe.offer.source)


def load_adapter(offer: Offer, base: LocalRunner) -> LocalRunner:
    assert offer.source
    with _failing_as(offer):
        return adapter_over(base, offer.name, offer.source)


@contextmanager
def _failing_as(offer: Offer, out_of_memory: int = 503) -> Iterator[None]:
    """The log gets the whole reason why a model did not load, and the client gets it without paths."""
    try:
        yield
    except InferError as error:
        log.warning("%s cannot be loaded: %s", offer.name, error)
        status = out_of_memory if isinstance(error, OutOfMemory) else ApiError.of(error).status
        reason = without_paths(str(error), offer.source, offer.name)
        raise ApiError(status, f"{offer.name} cannot be loaded: {reason}", param="model") from None
