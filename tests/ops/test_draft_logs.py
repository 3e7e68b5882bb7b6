"""A recurrence that logs drafts gives what a plain one gives on the accepted tokens alone."""

from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np
import pytest

from devices import GPU_BACKENDS, usable
from infer.backend import Part
from infer.compiler.kernel_choice import KernelChoice, attempt, matching_candidates
from infer.compiler.segment import bind
from infer.graph.draft_log import LOGGED_TOKENS, with_draft_logs
from infer.graph.ir import Activation, Constant, Graph, Node, State
from infer.kernels import STEP, Operand, Site
from infer.ops import Convolve, DeltaNet, Mamba2
from infer.placement.devices import first_device, open_device
from infer.plugins import Plugins
from infer.settings import Settings
from infer.step import Span, StepTable, body_table
from infer.tensor import Rows, Scratch, Slots, Vector

ROWS = 24
LOG = 3
NO_PAGES = np.zeros((0, 1), np.int32)
# For each step and each of two sequences: the certain tokens, those of the draft, and how many of those are accepted.
STEPS = [
    [(1, 3, 1), (18, 2, 2)],
    [(1, 3, 3), (1, 0, 0)],
    [(1, 3, 0), (1, 1, 1)],
    [(1, 2, 2), (1, 3, 3)],
    [(19, 0, 0), (1, 0, 0)],
    [(1, 0, 0), (2, 0, 0)],
]


def convolution(log):
    return Convolve(4, log=log), [Rows(139), Vector(4 * 139), Slots((3 + log) * 139)]


def delta_net(log):
    op = DeltaNet(1, 2, 32, 16, tiled=False, log=log)
    return op, [Rows(op.channels), Rows(2), Rows(2), Vector(2), Vector(2), Slots(op.state_width + log * op.entry_width)]


def mamba2(log):
    op = Mamba2(2, 16, 32, groups=1, log=log)
    return op, [Rows(op.channels), Rows(2), *[Vector(2)] * 3, Slots(op.state_width + log * op.entry_width)]


def run(device, site, launches, vectors, tokens, steps):
    """The outputs of each sequence's accepted tokens. Every rejected one gets the inputs of another position."""
    operands = {STEP, *site.outputs, *(x for launch in launches for x in launch.arguments if isinstance(x, Operand))}
    with ExitStack() as held:
        buffers = {}
        for operand in operands:
            nbytes = ROWS * operand.spec.row_bytes if isinstance(operand.spec, Rows | Scratch) else 2**15
            nbytes = 2 * operand.spec.slot_bytes if isinstance(operand.spec, Slots) else nbytes
            nbytes = 4 * operand.spec.width if isinstance(operand.spec, Vector) else nbytes
            buffers[operand] = held.enter_context(device.pool.lease(nbytes, operand.name))
            buffers[operand].memory.write(vectors.get(operand, np.full(nbytes // 4, np.nan, np.float32)))
        replay = device.record([Part([bind(x, Operand, buffers.get) for x in launches], buffers[STEP], ROWS)])
        results = [[], []]
        replayed = [0, 0]
        for step in steps:
            spans = []
            sources = []
            for slot, (certain, drafted, accepted) in enumerate(step):
                start = len(results[slot])
                ids = [0] * (certain + drafted)
                spans.append(Span(ids, start, NO_PAGES, slot, replayed=replayed[slot], drafted=drafted))
                sources += [*range(start, start + certain + accepted), *[-1] * (drafted - accepted)]
            for operand, values in tokens.items():
                buffers[operand].memory.write(values[sources])
            buffers[STEP].memory.write(body_table(spans))
            replay()
            out = buffers[site.outputs.out]
            rows = list(out.memory.read(out.nbytes).view(np.float32).reshape(ROWS, -1).copy())
            for slot, (certain, drafted, accepted) in enumerate(step):
                results[slot] += rows[: certain + accepted]
                replayed[slot] = accepted
                del rows[: certain + drafted]
        return results


@pytest.fixture(params=["reference", "cpu", *(pytest.param(name, marks=pytest.mark.thorough) for name in GPU_BACKENDS)])
def backend(request):
    with usable(request.param):
        yield request.param


@pytest.mark.parametrize("make", [convolution, delta_net, mamba2])
def test_rejected_tokens_leave_no_trace(backend, make):
    op, specs = make(LOG)
    inputs = [Operand(f"in{n}", spec) for n, spec in enumerate(specs)]
    (width,) = op.widths(*(spec.width for spec in specs))
    settings = Settings.check("setting", {"threads": ROWS + 1})  # With so many, the CPU cuts its tasks small.
    site = Site(op, inputs, [Operand("out", Rows(width))], ROWS, settings)
    rng = np.random.default_rng(0)
    tokens = {x: rng.standard_normal((40, x.spec.width), np.float32) for x in inputs if isinstance(x.spec, Rows)}
    vectors = {x: rng.random(x.spec.width, np.float32) for x in inputs if isinstance(x.spec, Vector)}

    plain, plain_specs = make(0)
    table = StepTable(body_table([Span([0] * 40, 0, NO_PAGES)]))
    state = np.zeros((1, plain_specs[-1].width), np.float32)
    (expected,) = plain.compute(table, *((tokens | vectors)[x] for x in inputs[:-1]), state)

    undrafted = [[(certain + accepted, 0, 0) for certain, _, accepted in step] for step in STEPS]
    plugins = Plugins()
    info = first_device(plugins, backend, settings)
    with closing(open_device(plugins, info, settings)) as device:
        choices = [attempt(site, each, info) for each in matching_candidates(site, plugins.kernels(info))]
        choices = [choice for choice in choices if isinstance(choice, KernelChoice)]
        has_tuned_kernel = backend == "cpu" or (backend != "reference" and make is not mamba2)
        assert len(choices) > has_tuned_kernel
        for choice in choices:
            results = run(device, site, choice.launches, vectors, tokens, STEPS)
            others = run(device, site, choice.launches, vectors, tokens, undrafted)
            for rows, without_drafts in zip(results, others, strict=True):
                np.testing.assert_allclose(rows, expected[: len(rows)], atol=1e-5, rtol=1e-4)
                np.testing.assert_array_equal(rows, without_drafts)


@dataclass(frozen=True)
class Unlogged(Convolve):
    """A plugin's op, which may do anything with its state."""


@dataclass(frozen=True)
class Logged(Convolve):
    def log_entry_width(self, x, *others):
        return 2 * x


def test_an_op_gets_a_log_only_if_its_own_class_offers_one():
    def graph_of(*ops):
        vector = Constant("ones", 10, lambda: np.ones(10, np.float32))
        nodes = tuple(Node.of(op, Activation(5), vector, State(5), vector) for op in ops)
        return with_draft_logs(Graph(nodes, nodes[-1].outputs[0], ()))

    graph = graph_of(Convolve(2), Logged(2))
    assert graph.logged_tokens == LOGGED_TOKENS
    assert [node.inputs.state.width for node in graph.nodes] == [5 + 5 * LOGGED_TOKENS, 5 + 10 * LOGGED_TOKENS]
    graph = graph_of(Convolve(2), Unlogged(2))
    assert (graph.logged_tokens, [node.op.log for node in graph.nodes]) == (0, [0, 0])
