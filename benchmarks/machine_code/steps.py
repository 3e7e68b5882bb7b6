"""Takes steps through the real engine on the idle driver, and lists the launches that each submits.

A launch is recognised by the buffers that it binds, such as a layer's KV cache, and never by its kernel's name.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from benchmarks.machine_code.card import IdleDriver, IdleMemory, WeightlessDevice, h100
from benchmarks.machine_code.launch import Launch
from benchmarks.published import SHAPES
from benchmarks.shapes import graph_of
from infer.engine.engine import BatchEntry, Engine
from infer.engine.pages import PageTable
from infer.placement.one_device import compile_on
from infer.plugins import Plugins
from infer.runtime.program import Program
from infer.settings import Settings
from infer.tensor import Matrix

CONTEXT = 32768


@dataclass(frozen=True)
class Stream:
    """One sequence of a step: the tokens that it has in the cache, and those that it adds."""

    depth: int
    tokens: int = 1


@dataclass(frozen=True)
class Step:
    """The launches of one step, in order. They are good until the model takes another."""

    launches: Sequence[Launch]
    matrices: Mapping[str, IdleMemory]
    """By their names in GGUF."""
    caches: Sequence[IdleMemory]
    """The keys and the values of the second layer that has any. The first may have work that serves all layers."""

    def binding(self, memories: Sequence[IdleMemory]) -> list[Launch]:
        """The launches that bind any of these."""
        return [each for each in self.launches if any(memory in each.dispatch.memories for memory in memories)]

    def products(self, *roles: str) -> Iterator[tuple[Launch, list[IdleMemory]]]:
        """One launch of each kernel and grid that multiplies by matrices such as `ffn_down`, and those matrices.

        The first and the last layer are left out, since they are planned with the embedding and with the head.
        """
        in_layers = {name: memory for name, memory in self.matrices.items() if name.startswith("blk.")}
        last = max(int(name.split(".")[1]) for name in in_layers)
        inner = [memory for name, memory in in_layers.items() if 0 < int(name.split(".")[1]) < last]
        wanted = [memory for name, memory in in_layers.items() if memory in inner and name.split(".")[2] in roles]
        for launch in {(each.dispatch.pipeline, each.size): each for each in self.binding(wanted)}.values():
            matrices = [memory for memory in inner if memory in launch.dispatch.memories]
            if launch.with_work(matrices, enough=1):  # A launch that only adds up partial sums may bind them too.
                yield launch, matrices


class PaperModel:
    """A published shape with default settings, loaded on the H100 on paper."""

    def __init__(self, shape: str, format: str, layers: int | None = None) -> None:
        self.shape = SHAPES[shape].cut(layers or SHAPES[shape].layers)
        card = h100()
        self.settings = Settings.model_validate({"tuned": False, "prefill_chunk": card.prefill_chunk})
        self.driver = IdleDriver()
        device = WeightlessDevice(card, self.driver, self.settings)
        self._lowered = compile_on(Plugins(), device, graph_of(self.shape, format), self.settings, vetted=False)
        self.engine = Engine(Program([self._lowered]), CONTEXT)

    def step(self, streams: Sequence[Stream]) -> Step:
        engine = self.engine
        with ExitStack() as held:
            batch = []
            for stream in streams:
                table = held.enter_context(engine.sequence())
                self.pretend_filled(table, stream.depth)
                batch.append(BatchEntry(table, [0] * stream.tokens))
            self.driver.submitted.clear()
            held.enter_context(engine.step(batch))
        dispatches = [each for submission in self.driver.submitted for each in submission if all(each.groups)]
        matrices = {weight.stored.name: self._memory(weight) for weight in self._lowered.matrices}
        launches = [Launch(dispatch, dispatches[:n]) for n, dispatch in enumerate(dispatches)]
        return Step(launches, matrices, [self._memory(cache) for cache in list(self._lowered.pages)[2:4]])

    def pretend_filled(self, table: PageTable, tokens: int) -> None:
        """Give a sequence the pages of so many tokens, without taking their steps."""
        with self.engine.locked():
            self.engine.pages.reserve(table, tokens)
            self.engine.growth.grow()
            self.engine.pages.commit(table, tokens)

    def elements(self, memories: Sequence[IdleMemory]) -> int:
        """The number of weights in the matrices that these hold."""
        return sum(matrix.rows * matrix.columns for matrix in self._matrices_in(memories))

    def formats(self, memories: Sequence[IdleMemory]) -> str:
        return " and ".join(dict.fromkeys(matrix.layout.format.name for matrix in self._matrices_in(memories)))

    def _matrices_in(self, memories: Sequence[IdleMemory]) -> list[Matrix]:
        return [matrix for weight, matrix in self._lowered.matrices.items() if self._memory(weight) in memories]

    def _memory(self, key: object) -> IdleMemory:
        memory = self.engine.local.only("counting").buffer(key).memory
        assert isinstance(memory, IdleMemory)
        return memory


@functools.cache
def paper_model(shape: str = "qwen3-8b", format: str = "Q4_K_M", layers: int | None = None) -> PaperModel:
    """The figures share their models, since planning one takes seconds."""
    return PaperModel(shape, format, layers)
