"""Brings the ways that files store experts to one: a stack [experts, outputs, inputs] for each projection."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace

from infer.checkpoints import StoredTensor
from infer.checkpoints.views import as_matrix, stacked, transposed
from infer.weights import Misfit, Tensors, check_shape

_KINDS = {"w1": "gate", "w3": "up", "w2": "down"}
_SINGLE = (
    (r"(?P<stem>.+\.experts)\.(?P<number>\d+)\.(?P<kind>gate|up|down|w[123])(_proj)?\.weight", "{}.{}_proj"),
    (r"(?P<stem>blk\.\d+)\.ffn_(?P<kind>gate|up|down)\.(?P<number>\d+)\.weight", "{}.ffn_{}_exps.weight"),
)


def stack_experts(tensors: Tensors, count: int, width: int, inner: int) -> Tensors:
    """Stack a file's experts, whether it has a tensor for each, or gate and up fused in one and perhaps transposed."""
    result = dict(tensors)
    singles = defaultdict[tuple[str, str], dict[int, StoredTensor]](dict)
    for name in tensors:
        for pattern, target in _SINGLE:
            match = re.fullmatch(pattern, name)
            if match and int(match["number"]) < count:
                kind = _KINDS.get(match["kind"], match["kind"])
                singles[target.format(match["stem"], kind), kind][int(match["number"])] = result.pop(name)
    for (name, kind), experts in singles.items():
        if name in result:
            raise Misfit(f"it has both the tensor {name} and a tensor for each expert")
        result[name] = _stack(_in_order(experts, count, (width, inner) if kind == "down" else (inner, width)))

    for name in [name for name in result if re.search(r"(experts\.gate_up_proj|ffn_gate_up_exps\.weight)$", name)]:
        fused = result.pop(name)
        down_name = name.replace("gate_up", "down")
        down = result.get(down_name)
        for part in (name.replace("gate_up", "gate"), name.replace("gate_up", "up")):
            if part in result:
                raise Misfit(f"it has both the tensor {name} and {part}, which is half of it")
        is_transposed = down and (fused.shape, down.shape) == ((count, width, 2 * inner), (count, inner, width))
        if down and is_transposed and fused.format.weights == down.format.weights == 1:
            fused, result[down_name] = (_stack(list(map(transposed, _parts(each, count)))) for each in (fused, down))
        check_shape(fused, (count, 2 * inner, width))
        halves = _parts(fused, 2 * count)
        result |= {name.replace("gate_up", kind): _stack(halves[n::2]) for n, kind in enumerate(("gate", "up"))}
    return result


def _in_order(experts: dict[int, StoredTensor], count: int, shape: tuple[int, int]) -> list[StoredTensor]:
    known, first = next(iter(experts.items()))
    for number in range(count):
        if number not in experts:
            start, _, end = first.name.rpartition(f".{known}.")
            raise Misfit(f"it lacks the tensor {start}.{number}.{end}")
        check_shape(experts[number], shape)
        if experts[number].format is not first.format:
            raise Misfit(f"the tensors {experts[number].name} and {first.name} differ in format")
    return [as_matrix(experts[number], shape[1]) for number in range(count)]


def _parts(stack: StoredTensor, count: int) -> list[StoredTensor]:
    matrix = as_matrix(stack, stack.shape[-1])
    rows = matrix.shape[0] // count
    return [matrix.rows(n * rows, (n + 1) * rows) for n in range(count)]


def _stack(matrices: list[StoredTensor]) -> StoredTensor:
    return replace(stacked(matrices), shape=(len(matrices), *matrices[0].shape))
