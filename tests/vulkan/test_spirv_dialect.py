import operator

import numpy as np
import pytest

from infer import lang
from infer.gpu import Feature
from infer.lang import Element, Kernel, Schedule
from infer_vulkan import routines
from infer_vulkan.dialect import to_spirv
from infer_vulkan.spirv import Capability, Decoration, Op

INTEGERS = np.array([0, 1, -1, 2, 7, -7, 31, 255, 65536, 2**24 + 1, 2**31 - 1, -(2**31)], np.int32)
FLOATS = np.array([0, 1, -1, 0.5, 1.5, 2.5, -2.5, 0.1, 1e-15, -3e15, 16777216, 1 + 2**-23], np.float32)
WORDS = Schedule(64, words_only=True)


def pairs(first, second):
    return [grid.ravel() for grid in np.meshgrid(first, second)]


def instructions(code, op):
    """The operands of each."""
    words, at = np.frombuffer(code, np.uint32).tolist(), 5
    while at < len(words):
        if words[at] & 0xFFFF == op:
            yield words[at + 1 : at + (words[at] >> 16)]
        at += words[at] >> 16


def capabilities(kernel):
    return {Capability(number).name for (number,) in instructions(to_spirv(kernel), Op.Capability)}


def mapping(function, *inputs, schedule=WORDS):
    """A kernel that writes the bits of `function`'s results, a row for each, after its inputs."""
    k, count = Kernel("map", schedule), len(inputs[0])
    sources = [k.buffer(n, Element.F32 if x.dtype == np.float32 else Element.I32) for n, x in enumerate(inputs)]
    out = k.buffer("out", Element.I32, count, writable=True)
    for i in k.spread(count):
        for row, value in enumerate(function(*(source[i] for source in sources))):
            if value.type is lang.Scalar.BOOL:
                value = lang.where(value, 1, 0)
            out[row, i] = lang.bits_of(value) if value.type is lang.Scalar.F32 else value
    return k, row + 1


@pytest.fixture
def checked(run, driver, validate):
    def checked(kernel, *arrays, **options):
        results = run(kernel, *arrays, **options)
        validate(driver.source(kernel))
        return results

    return checked


@pytest.fixture
def apply(checked):
    def apply(function, *inputs, **options):
        kernel, rows = mapping(function, *inputs, **options)
        return checked(kernel, *inputs, np.full((rows, len(inputs[0])), -99, np.int32))[-1]

    return apply


def assert_like_numpy(apply, function, *inputs):
    for row, (actual, wanted) in enumerate(zip(apply(function, *inputs), function(*inputs), strict=True)):
        np.testing.assert_array_equal(actual.view(np.float32) if wanted.dtype.kind == "f" else actual, wanted, str(row))


def ordered(a, b):
    comparisons = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
    return [
        *(compare(a, b) for compare in comparisons),
        lang.minimum(a, b),
        lang.maximum(a, b),
        lang.where(a < b, b, a),
    ]


def test_integers_wrap_and_compare_with_their_sign(apply):
    def function(a, b):
        return [a + b, a - b, a * b, -a, a & b, a | b, a ^ b, lang.to_float(a >> 8), *ordered(a, b)]

    assert_like_numpy(apply, function, *pairs(INTEGERS, INTEGERS))


def test_division_and_shifts(apply):
    assert_like_numpy(apply, lambda a, b: [a // b, a % b], *pairs(INTEGERS[INTEGERS >= 0], INTEGERS[INTEGERS > 0]))
    assert_like_numpy(apply, lambda a, b: [a << b, a >> b], *pairs(INTEGERS, np.arange(32, dtype=np.int32)))


def test_booleans(apply):
    def function(a, b):
        return [
            (a > 0) & (b > 0),
            (a > 0) | (b > 0),
            (a > 0) ^ (b > 0),
            (a > 0) ^ True,
            lang.where(a > 0, b > 0, False),
        ]

    assert_like_numpy(apply, function, *pairs(INTEGERS, INTEGERS))


def test_float_arithmetic_is_correctly_rounded(apply):
    assert_like_numpy(apply, lambda a, b: [a + b, a - b, a * b, -a, abs(a), *ordered(a, b)], *pairs(FLOATS, FLOATS))


def test_constants_keep_their_bits(apply):
    def function(a):
        return [a ^ 0x80000001, a + -5, *(lang.where(a == 0, x, 0.0) for x in (0.1, 1 + 2**-23, -3.4028235e38))]

    bits = apply(function, np.zeros(1, np.int32))[:, 0].view(np.uint32)
    assert bits.tolist() == [0x80000001, 0xFFFFFFFB, 0x3DCCCCCD, 0x3F800001, 0xFF7FFFFF]


def test_a_product_is_not_fused_with_a_sum(apply):
    def function(x):
        return [x * x - 1.0]

    x = np.array([1 + 2**-12], np.float32)
    assert apply(function, x).view(np.float32) == 2**-11
    decorations = [operands[1] for operands in instructions(to_spirv(mapping(function, x)[0]), Op.Decorate)]
    assert decorations.count(Decoration.NoContraction) == 2


def test_rounding_ties_go_to_even(apply):
    x = np.array([0.5, 1.5, 2.5, -0.5, -1.5, 0.49999997, -126.7, 8388609], np.float32)
    assert apply(lambda x: [lang.round_to_int(x)], x)[0].tolist() == [0, 2, 2, 0, -2, 0, -127, 8388609]


def test_functions_are_as_accurate_as_vulkan_promises(apply):
    def function(x):
        return [lang.exp(lang.minimum(x, 20.0)), lang.sqrt(abs(x) + 1.0), lang.tanh(x), x / 3.0]

    x = np.array([0, 1e-3, 0.5, -1, 11, -11, 21, -21, 1000, -1000, -1e30], np.float32)
    *actual, fused = apply(lambda x: [*function(x), lang.fma(x, 3.0, 1.0)], x).view(np.float32)
    np.testing.assert_allclose(actual, function(x.astype(np.float64)), rtol=5e-6, atol=2e-7)
    np.testing.assert_allclose(fused, 3 * x + 1, rtol=2e-7)


def test_sines_are_accurate_at_the_angles_of_a_long_context(apply):
    x = np.concatenate([np.linspace(-7, 7, 999), np.linspace(0, 200_000, 5001)]).astype(np.float32)
    actual = apply(lambda x: [lang.sin(x), lang.cos(x)], x).view(np.float32)
    np.testing.assert_allclose(actual, [np.sin(x.astype(np.float64)), np.cos(x.astype(np.float64))], rtol=0, atol=3e-7)


@pytest.mark.parametrize("convert", [lang.float_from_half, routines.from_half], ids=["as compiled", "spelled out"])
def test_every_half_is_read_exactly(apply, convert):
    bits = np.arange(65536, dtype=np.int32)
    wanted = bits.astype(np.uint16).view(np.float16)
    np.testing.assert_array_equal(apply(lambda x: [convert(x)], bits)[0].view(np.float32), wanted)


@pytest.mark.parametrize("pack", [lang.pack_halves, routines.pack_halves], ids=["as compiled", "spelled out"])
def test_floats_go_to_the_nearest_half(apply, pack):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    low = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    high = -low[::-1]
    wanted = np.stack([low, high], axis=1).astype(np.float16).view(np.int32)[:, 0]
    np.testing.assert_array_equal(apply(lambda a, b: [pack(a, b)], low, high)[0], wanted)


def test_bytes_are_signed_in_a_dot_product(apply, needs):
    needs(Feature.INT8_DOT)
    words = np.array([0, 0x7F7F7F7F, 0x80808080, 0xFFFFFFFF, 0x017F80FF, 0x04030201], np.uint32).view(np.int32)
    a, b = pairs(words, words)
    wanted = (a.view(np.int8).astype(int) * b.view(np.int8)).reshape(-1, 4).sum(axis=1)
    np.testing.assert_array_equal(apply(lambda a, b: [lang.dot4(a, b)], a, b)[0], wanted)


def test_tables(apply):
    def function(i):
        return [lang.lookup([-127, 3, 2**30], i), lang.lookup([0.5, 2, -0.1], i)]

    assert_like_numpy(apply, function, np.array([2, 0, 1, 2], np.int32))


def test_four_elements_come_from_any_memory(checked):
    k = Kernel("quads", Schedule(4, words_only=True))
    x, y = k.buffer("x", Element.F32, 8), k.buffer("y", Element.F32, 4, writable=True)
    shared, own = k.shared(16), k.private(4)
    for lane, value in enumerate(x.load4(k.local, 4)):
        shared[4 * k.local + lane] = value + x[k.local, 1]
    k.barrier()
    for lane, (a, b) in enumerate(zip(shared.load4(0, 12 - 4 * k.local), y.load4(k.local, 0), strict=True)):
        own[lane] = a * b
    for lane in k.loop(0, 4):
        y[k.local, lane] = own[3 - lane]
    given, factors = np.arange(32, dtype=np.float32).reshape(4, 8), np.arange(16, dtype=np.float32).reshape(4, 4)
    wanted = ((given[:, 4:] + given[:, 1:2])[::-1] * factors)[:, ::-1]
    np.testing.assert_array_equal(checked(k, given, factors)[1], wanted)


def test_four_elements_of_a_read_only_argument_take_one_load():
    k = Kernel("quad")
    k.buffer("y", Element.I32, writable=True)[0] = sum(k.buffer("x", Element.I32).load4(0, 4))
    code = to_spirv(k)
    (quad,) = [result for result, _, length in instructions(code, Op.TypeVector) if length == 4]
    assert [type for type, *_ in instructions(code, Op.Load)].count(quad) == 1


def test_loops_and_branches_nest_in_a_folded_grid(checked):
    k = Kernel("nested")
    out, total = k.buffer("out", Element.I32, 8, writable=True), k.variable(0)
    for i in k.loop(-2, k.group_x - 3):
        with k.when(i != 1):
            for j in k.loop(i, 9, 3):
                total.value += j + k.group_y
    out[k.group_y, k.group_x] = total.value
    wanted = [
        [sum(j + y for i in range(-2, x - 3) if i != 1 for j in range(i, 9, 3)) for x in range(7)] + [-1]
        for y in (0, 1)
    ]
    assert checked(k.folded(3, 7), np.full((2, 8), -1, np.int32), groups=(3, 2, 3))[0].tolist() == wanted


def test_a_barrier_shows_what_others_wrote_to_a_buffer(checked):
    k = Kernel("reverse", WORDS)
    data = k.buffer("data", Element.I32, 64, writable=True)
    data[0, k.local] = k.local
    k.barrier(buffers=True)
    data[1, k.local] = data[0, 63 - k.local]
    assert checked(k, np.zeros((2, 64), np.int32))[0][1].tolist() == list(range(63, -1, -1))


@pytest.mark.parametrize("subgroups", [False, True], ids=["workgroup memory", "subgroups"])
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_reductions(apply, info, needs, subgroups, dtype):
    if subgroups:
        needs(Feature.SUBGROUPS)

    def function(x):
        return [x.kernel.reduce("add", x), x.kernel.reduce("max", x), *x.kernel.sum_lanes([x], 4)]

    x = np.random.default_rng(0).integers(-1000, 100, 128).astype(dtype)
    total, most, fours = apply(function, x, schedule=Schedule(128, info.subgroup * subgroups, True)).view(dtype)
    assert (set(total), set(most)) == ({x.sum()}, {x.max()})
    np.testing.assert_array_equal(fours[::4], x.reshape(-1, 4).sum(axis=1))


def tile_product(subgroup, tile):
    """Two rows of tiles of a, against one of b, over two steps of depth. Each subgroup takes a row."""
    (m, n, depth), k = tile, Kernel("tiles", Schedule(2 * subgroup, subgroup, True, tile))
    stride, staged = depth + 4, []
    for name, rows in (("a", 2 * m), ("b", n)):
        words = k.buffer(name, Element.I32)
        staged.append(k.shared(rows * stride, Element.I32))
        for i in k.spread(rows * depth):
            staged[-1][i // depth * stride + i % depth] = words[i]
    k.barrier()
    total, a, b = k.fragment("sum"), k.fragment("a", "f16"), k.fragment("b", "f16")
    first, sums = k.local // subgroup * m, k.shared(2 * m * n)
    for start in k.loop(0, depth, depth // 2):
        k.move_tile(a, staged[0], first * stride + start, stride)
        k.move_tile(b, staged[1], start, stride)
        k.multiply_tiles(total, a, b)
    k.move_tile(total, sums, first * n, n)
    k.barrier()
    out = k.buffer("out", Element.F32, writable=True)
    for i in k.spread(2 * m * n):
        out[i] = sums[i]
    return k


def test_fragments_multiply_by_the_transpose(run, info, needs):
    needs(Feature.MATRIX)
    m, n, depth = info.tile
    a, b = (np.random.default_rng(rows).integers(-99, 99, (rows, 2 * depth)).astype(np.float16) for rows in (2 * m, n))
    product = run(tile_product(info.subgroup, info.tile), a, b, np.zeros((2 * m, n), np.float32))[2]
    np.testing.assert_array_equal(product, a.astype(np.float32) @ b.astype(np.float32).T)


def test_fragments_that_are_not_square_are_valid(validate):
    validate(to_spirv(tile_product(32, (16, 8, 32))))


def test_a_module_asks_only_for_what_it_uses():
    def of(function):
        return capabilities(mapping(function, INTEGERS, schedule=Schedule(64, 32, True, (16, 16, 16)))[0]) - {"Shader"}

    assert of(lambda x: [lang.pack_halves(lang.float_from_half(x), 1.0)]) == set()
    assert of(lambda x: [lang.dot4(x, x)]) == {"DotProduct", "DotProductInput4x8BitPacked"}
    assert of(lambda x: [x.kernel.reduce("add", x)]) == {"GroupNonUniform", "GroupNonUniformArithmetic"}
    assert of(lambda x: x.kernel.sum_lanes([x], 4)) == {"GroupNonUniform", "GroupNonUniformShuffle"}
    matrices = {"Shader", "GroupNonUniform", "CooperativeMatrix", "VulkanMemoryModel", "Float16"}
    assert capabilities(tile_product(32, (16, 16, 16))) == matrices
