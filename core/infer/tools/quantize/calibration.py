"""Computes an importance matrix, by watching what each matrix is multiplied by while a model reads a text."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from infer.checkpoints.imatrix import CHUNK_SIZE, ColumnSums, Floats, ImportanceMatrix
from infer.engine.engine import Engine
from infer.errors import InferError, UsageError
from infer.graph.ir import Activation, Constant, Node, Weight, inputs_of
from infer.model.prompts import Prompt
from infer.model.quantize.encoding import decoded
from infer.model.quantize.importance import entry_name
from infer.model.quantize.roles import is_table
from infer.model.stepping import Positions, walk
from infer.ops import Experts, GatedMatMul, MatMul
from infer.ops.gating import gated
from infer.ops.head_matmul import HeadMatMul
from infer.runtime.program import Breakpoint
from infer.text import Tokenizer
from infer.text.long_texts import shortened
from infer.tools.quantize.divergence import windows_of
from infer.tools.quantize.runner import Runner
from infer.tracing import TracedModel

log = logging.getLogger("infer")

_WAITING_BYTES = 2**30
"""The most inputs of experts to keep. Their matrices are decoded once for each so many."""


def chunks_of(
    runner: Runner, model: TracedModel, tokenizer: Tokenizer, text: str, size: int | None, most: int | None
) -> list[list[int]]:
    """Cut a text as llama-imatrix does: BOS takes the place of each chunk's first token, and a remainder is dropped.

    A text that is shorter than a chunk is one chunk. There are no more than `most`.
    """
    context = runner.context(model)
    size = size or min(CHUNK_SIZE, context)
    if size > context:
        raise UsageError(f"chunks of {size} tokens do not fit in a context of {context}. Lower --chunk-size.")
    text = shortened(tokenizer, text, most * size) if most else text
    if model.graph.has_pooling:
        return windows_of(tokenizer, text, None, size, embeds=True)[:most]
    bos = [token for token in tokenizer.encode("", add_special_tokens=True)[:1] if token == tokenizer.bos_id]
    ids = bos + tokenizer.encode(text, parse_special=False)
    if len(ids) < 2:
        raise UsageError("two tokens are the least to compute an importance matrix from. Give a longer text.")
    starts = range(0, max(len(ids) - size, 0) + 1, size)[:most]
    return [bos + ids[first + len(bos) : first + size] for first in starts]


def compute_imatrix(
    runner: Runner,
    model: TracedModel,
    chunks: Sequence[list[int]],
    datasets: Sequence[str],
    advance: Callable[[int], None],
) -> ImportanceMatrix:
    """The model must be under GGUF's names and in its order of columns. `advance(1)` is called after each chunk."""
    with runner.load(model, chunks) as engine:
        collector = _Collector(model, engine)
        for ids in chunks:
            walk(engine, Prompt(ids), collector.visit)
            advance(1)
    return ImportanceMatrix(collector.finish(), datasets, len(chunks), len(chunks[0]))


class _Collector:
    """Sums the squares of each matrix's inputs."""

    def __init__(self, model: TracedModel, engine: Engine) -> None:
        self._engine = engine
        uses = model.architecture.uses(model.checkpoint, model.config)
        self._names = {use.stored.name: entry_name(use) for use in uses if not (use.constant or is_table(use))}
        self._experts = {_stack_name(node): node for node in model.graph.nodes if type(node.op) is Experts}
        """The traced nodes, which have all of a layer's experts. A node that runs may have only some."""
        self._squares: dict[str, NDArray[np.float64]] = {}
        self._counts: dict[str, NDArray[np.float64]] = {}
        self._readers: dict[tuple[str, Activation], Node] = {}
        self._waiting = defaultdict[str, list[tuple[Floats, Floats]]](list)
        self._waiting_bytes = 0

    def visit(self, stop: Breakpoint, positions: Positions) -> None:
        node = stop.node
        if type(node.op) in (MatMul, GatedMatMul, HeadMatMul):
            self._add_products(node, stop.rows)
        elif type(node.op) is Experts and self._is_first_reader(_stack_name(node), node):
            x, routing = (self._read(each, stop.rows) for each in (node.inputs.x, node.inputs.routing))
            self._waiting[_stack_name(node)].append((x, routing[:, : routing.shape[1] // 2]))
            self._waiting_bytes += x.nbytes
            if self._waiting_bytes > _WAITING_BYTES:
                self._add_experts()
        stop.run()

    def finish(self) -> dict[str, ColumnSums]:
        self._add_experts()
        entries = {}
        for name, squares in self._squares.items():
            if not np.all(squares <= np.finfo(np.float32).max):
                raise InferError(
                    f"the inputs of {name} are not finite, so the weights may be damaged. Download the model again."
                )
            entries[self._names[name]] = ColumnSums(squares.astype("f4").ravel(), self._counts[name].astype("f4"))
        counts = np.concatenate([[], *(self._counts[name] for name in self._experts)])
        if not counts.all():
            unseen = np.count_nonzero(counts == 0)
            log.warning(
                "no token chose %d of the %d experts. A longer, more varied text is better.", unseen, len(counts)
            )
        return entries

    def _add_products(self, node: Node, rows: int) -> None:
        weights = {weight.stored.name: weight.stored for weight in inputs_of([node], Weight)}
        names = [name for name in weights if name in self._names and self._is_first_reader(name, node)]
        if names:
            squares = _column_squares(self._read(node.inputs.x, rows))
            by_head = squares.reshape(node.op.heads if isinstance(node.op, HeadMatMul) else 1, -1)
            for name in names:
                self._add(name, by_head[:, : weights[name].shape[-1]], np.full(1, rows))

    def _add_experts(self) -> None:
        """The op keeps the inputs of each expert's `down` to itself, so they are computed again here."""
        for name, steps in self._waiting.items():
            node = self._experts[name]
            assert isinstance(node.op, Experts)
            count = node.op.count
            x, chosen = (np.vstack(each) for each in zip(*steps, strict=True))
            gates, ups, downs = (_weight(each) for each in (node.inputs.gates, node.inputs.ups, node.inputs.downs))
            inner = downs.stored.shape[-1]
            stored_biases = node.inputs.biases
            biases = stored_biases.read() if isinstance(stored_biases, Constant) else np.zeros(count * 2 * inner, "f4")
            counts = np.zeros(count)
            of_x = np.zeros((count, x.shape[1]))
            of_inner = np.zeros((count, inner))
            for expert in np.intersect1d(chosen, range(count)).astype(int).tolist():
                rows = x[(chosen == expert).any(axis=1)]
                bias = biases.reshape(count, -1)[expert]
                gate = rows @ _matrix_of(gates, expert, inner).T + bias[:inner]
                up = rows @ _matrix_of(ups, expert, inner).T + bias[inner : 2 * inner]
                counts[expert] = len(rows)
                of_x[expert] = _column_squares(rows)
                with np.errstate(over="ignore"):
                    of_inner[expert] = _column_squares(gated(node.op.activation, gate, up))
            # Gate and up may be one tensor of the file.
            for stack, squares in {gates.stored.name: of_x, ups.stored.name: of_x, name: of_inner}.items():
                self._add(stack, squares, counts)
        self._waiting.clear()
        self._waiting_bytes = 0

    def _add(self, name: str, squares: NDArray[np.float64], counts: NDArray[np.float64]) -> None:
        self._squares[name] = self._squares.get(name, 0) + squares
        self._counts[name] = self._counts.get(name, 0) + counts

    def _is_first_reader(self, name: str, node: Node) -> bool:
        """Several nodes may each multiply one input by some rows of a tensor. It counts once."""
        assert isinstance(node.inputs.x, Activation)
        return self._readers.setdefault((name, node.inputs.x), node) is node

    def _read(self, activation: object, rows: int) -> Floats:
        assert isinstance(activation, Activation)
        return self._engine.local.read(activation, rows).copy()


def _column_squares(x: Floats) -> NDArray[np.float64]:
    return np.asarray(np.einsum("ij,ij->j", x, x), np.float64)


def _weight(source: object) -> Weight:
    assert isinstance(source, Weight)
    return source


def _stack_name(node: Node) -> str:
    return _weight(node.inputs.downs).stored.name


def _matrix_of(stack: Weight, expert: int, rows: int) -> Floats:
    stored = stack.stored.rows(expert * rows, (expert + 1) * rows)
    matrix = decoded(stored.format, stored.data).reshape(rows, -1)
    stored.evict()
    return matrix
