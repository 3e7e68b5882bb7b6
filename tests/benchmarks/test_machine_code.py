"""The interpreter of machine code, on small kernels whose counts are known by hand."""

import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks.machine_code import __main__ as command_line
from benchmarks.machine_code.card import IdleDriver, resident_workgroups
from benchmarks.machine_code.figure import Figure
from benchmarks.machine_code.launch import Launch, Sample
from benchmarks.machine_code.products import inner_loops
from benchmarks.machine_code.sass import nvdisasm
from devices import missing
from infer import InferError
from infer.gpu import Dispatch
from infer.lang import Element, Kernel, Schedule, dot4, fma, maximum, minimum, where
from infer_cuda.backend import CudaBackend

WARP = 32


@pytest.fixture
def tools():
    try:
        return CudaBackend().nvrtc, nvdisasm()
    except InferError as error:
        return missing(str(error))


def kernel(threads=WARP):
    return Kernel("counted", Schedule(threads, WARP, words_only=True, tile=(16, 8, 16)))


def buffer(words=1 << 16):
    """Given a number, it is unknown. Given integers, it holds them."""
    memory = IdleDriver().allocate(4 * (words if isinstance(words, int) else len(words)))
    if not isinstance(words, int):
        memory.write(np.array(words, np.int32))
    return memory


def launch(k, *memories, groups=(1, 1, 1), earlier=()):
    return Launch(Dispatch(k, memories, groups), earlier)


def stored(launched, memory, count):
    addresses = launched.memory.address_of(memory) + 4 * np.arange(count)
    ((array, offsets, threads),) = launched.memory.split(addresses, np.ones(count, bool))
    words = array.load(offsets, threads)
    assert (words >= 0).all()
    return words.astype(np.uint32).view(np.int32)


def test_integers_are_computed_as_numpy_does(tools):
    def formulas(a, b, small):
        positive = a & 0x7FFFFFFF
        return [
            *(a + b * 77 - 5, a * b, a - b, -a, a << small, a >> small, (a << 5) + b, (a ^ b) & 0xFF00 | small),
            *(positive // 7, positive % 1000, positive // (small + 1), positive % ((b & 0xFFFFF) + 1), positive >> 9),
            *(minimum(a, b), maximum(a + 3, b), maximum(maximum(a, b), small), a << 20 >> 20),
            *(where((a < b) & (small != 3) | (b == 0), a, 9), a & 0xFF | (b & 0xFF) << 8 | (a >> 8 & 0xFF) << 16),
        ]

    rng = np.random.default_rng(0)
    a, b = rng.integers(-(2**31), 2**31, (2, WARP)).astype(np.int32)
    a[:3], b[:3] = [0, -1, -(2**31)], [0, 1, 2**31 - 1]
    small = np.arange(WARP, dtype=np.int32)
    k = kernel()
    given, out = k.buffer("given", Element.I32, WARP), k.buffer("out", Element.I32, WARP, writable=True)
    for row, value in enumerate(formulas(given[0, k.local], given[1, k.local], k.local)):
        out[row, k.local] = value
    results = buffer()
    launched = launch(k, buffer([*a, *b]), results)
    launched.interpret([0])
    expected = np.array(formulas(a, b, small), np.int32)
    np.testing.assert_array_equal(stored(launched, results, expected.size).reshape(expected.shape), expected)


def test_threads_that_part_meet_again_and_pass_integers_to_each_other(tools):
    k = kernel(64)
    given, out = k.buffer("given", Element.I32), k.buffer("out", Element.I32, writable=True)
    total = k.variable(0)
    for i in k.loop(0, given[k.local]):
        total.value += given[i] // given[63]
    out[k.group_x * 64 + k.local] = total.value + k.reduce("add", total.value) * k.group_x
    values = [*range(63), 3]
    results = buffer()
    launched = launch(k, buffer(values), results, groups=(2, 1, 1))
    launched.interpret([0, 1])
    totals = np.array([sum(each // 3 for each in values[:count]) for count in values])
    assert stored(launched, results, 128).tolist() == [*totals, *(totals + totals.sum())]


def test_work_is_found_through_a_list_that_an_earlier_launch_has_written(tools):
    dealer = kernel()
    table, work = dealer.buffer("table", Element.I32), dealer.buffer("work", Element.I32, writable=True)
    with dealer.when((dealer.group_y == 2) & (dealer.local == 0)):
        work[0] = table[0] * 2
    k = kernel()
    work, data = k.buffer("work", Element.I32), k.buffer("data", Element.F32)
    with k.when((k.group_x < work[0]) & (k.group_y == 1)):
        k.buffer("out", Element.F32, writable=True)[k.local] = data[k.local]
    dealt, weights = buffer(), buffer()
    earlier = [Dispatch(dealer, [buffer([3]), dealt], (1, 3, 1))]
    launched = launch(k, dealt, weights, buffer(), groups=(10, 2, 1), earlier=earlier)
    assert launched.with_work([weights]) == [10, 11, 12, 13, 14, 15]


def chained_loads(together, *, is_broadcast=False):
    """A barrier ends each of `given[0]` trips, so no load of the next can be issued early."""
    k = kernel(64)
    given, data = k.buffer("given", Element.I32), k.buffer("data", Element.I32, 256, writable=True)
    total = k.variable(0)
    for trip in k.loop(0, given[0]):
        loads = [data.load4(trip * together + n, 0 if is_broadcast else 4 * k.local) for n in range(together)]
        for word in (word for load in loads for word in load):
            total.value += dot4(word, given[1])
        data[255, k.local] = total.value
        k.barrier(buffers=True)
    weights = buffer()
    return Sample.of(launch(k, buffer([5, 1]), weights), [weights])


@pytest.mark.parametrize("together", [1, 4])
def test_bytes_in_flight_are_those_issued_before_the_first_is_used(tools, together):
    sample = chained_loads(together)
    assert sample.counts.round_trips.tolist() == [5]
    assert sample.bytes_a_round_trip == 64 * together * 16
    assert sample.counts.of("IDP") == 5 * 2 * together * 4  # Trips, warps, loads and words.


def test_a_warp_that_loads_one_address_loads_it_once(tools):
    assert chained_loads(1, is_broadcast=True).bytes_a_round_trip == 2 * 16


def test_a_prologue_and_the_inner_loop_are_told_apart(tools):
    k = kernel()
    given, data = k.buffer("given", Element.I32), k.buffer("data", Element.F32, writable=True)
    total = k.variable(1.0)
    for _ in k.loop(0, given[0]):
        total.value = total.value * 1.5
    for i in k.loop(0, given[1]):
        total.value = fma(data[i], total.value, total.value)
    data[0] = total.value
    weights = buffer()
    counts = launch(k, buffer([1000, 64]), weights).interpret([0], [weights])
    inner, _ = inner_loops(counts)
    assert (counts.of("FMUL"), counts.of("FFMA")) == (1000, 64)
    assert counts.of("FMUL", among=inner) == 0 < counts.of("FFMA", among=inner)
    assert 1000 < counts.before_first_load <= counts.instructions - 2 * 64


def test_matrix_instructions_are_counted_with_their_shape(tools):
    k = kernel()
    shared, sums = k.shared(16 * 12, Element.I32), k.shared(16 * 8)
    a, b, total = k.fragment("a", "f16"), k.fragment("b", "f16"), k.fragment("sum")
    for operand in (a, b):
        k.move_tile(operand, shared, 0, 12)
    for _ in k.loop(0, k.buffer("given", Element.I32)[0]):
        k.multiply_tiles(total, a, b)
    k.move_tile(total, sums, 0, 8)
    k.barrier()
    k.buffer("out", Element.F32, writable=True)[k.local] = sums[k.local]
    counts = launch(k, buffer([7]), buffer()).interpret([0])
    issued = zip(counts.issued, counts.code.instructions, strict=True)
    assert sum(times * each.multiply_adds for times, each in issued if each.opcode == "HMMA") == 7 * 16 * 8 * 16
    assert counts.main_multiply() == "HMMA"


@pytest.mark.parametrize(("stride", "ways"), [(0, 1), (1, 1), (2, 2), (8, 8), (33, 1)])
def test_bank_conflicts_follow_from_the_addresses(tools, stride, ways):
    k = kernel()
    given, shared = k.buffer("given", Element.I32), k.shared(2048)
    shared[k.local] = 1.0
    k.barrier()
    k.buffer("out", Element.F32, writable=True)[k.local] = shared[k.local * given[0]]
    assert max(launch(k, buffer([stride]), buffer()).interpret([0]).bank_conflicts.values()) == ways


def test_what_cannot_be_followed_is_an_error_and_not_a_guess(tools):
    k = kernel()
    data = k.buffer("data", Element.I32, writable=True)
    for i in k.loop(0, data[0]):
        data[i + 1] = data[i] * 3
    with pytest.raises(InferError, match="trips depend on a value that is not known"):
        launch(k, buffer()).interpret([0])
    with pytest.raises(InferError, match="outside every buffer"):
        launch(k, buffer([100, 0, 0, 0])).interpret([0])


@pytest.mark.parametrize(
    ("threads", "registers", "shared_kib", "resident"),
    [(32, 16, 0, 32), (1024, 32, 0, 2), (128, 128, 0, 4), (128, 129, 0, 3), (256, 255, 0, 1), (128, 32, 76, 2)],
)
def test_the_scarcest_resource_limits_the_resident_workgroups(threads, registers, shared_kib, resident):
    assert resident_workgroups(threads, registers, shared_kib << 10) == resident


@pytest.mark.parametrize(("value", "flags", "status"), [(3, ["--check"], 1), (3, [], 0), (2, ["--check"], 0)])
def test_check_fails_only_for_a_short_figure(monkeypatch, value, flags, status):
    monkeypatch.setitem(command_line.FIGURES, "7", lambda: [Figure("cost", value, 2.5, more_is_better=False)])
    result = CliRunner().invoke(command_line.main, ["7", *flags])
    assert (result.exit_code, "SHORT" in result.output) == (status, value == 3)


@pytest.mark.thorough
def test_the_counted_figures_meet_their_targets(tools):
    """Figure 6 is a time, and no test is timed."""
    result = CliRunner().invoke(command_line.main, [*"1234578", "smaller", "--check"])
    assert result.exit_code == 0, result.output
