from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

import infer
from backends import engine_of
from infer.compiler.memory_plan import LiveRange, plan_memory
from random_models import Shape, write_model

RANGES = st.lists(
    st.builds(
        lambda nbytes, first, length: LiveRange(nbytes, first, first + length),
        st.integers(0, 1000),
        st.integers(0, 20),
        st.integers(0, 8),
    ),
    max_size=40,
)


@settings(deadline=None)
@given(RANGES)
def test_tensors_fit_their_buffers_and_never_meet_in_one(ranges):
    sizes, buffer_of = plan_memory(dict(enumerate(ranges)))
    placed = [(live, buffer_of[index]) for index, live in enumerate(ranges)]
    assert all(live.nbytes <= sizes[buffer] for live, buffer in placed)
    for (a, a_buffer), (b, b_buffer) in combinations(placed, 2):
        assert a_buffer != b_buffer or a.last < b.first or b.last < a.first


@settings(deadline=None)
@given(RANGES)
def test_tensors_of_one_size_take_only_as_many_buffers_as_are_alive_at_once(ranges):
    busiest = max(sum(live.first <= time <= live.last for live in ranges) for time in range(30))
    sizes, _ = plan_memory({n: LiveRange(8, live.first, live.last) for n, live in enumerate(ranges)})
    assert len(sizes) == busiest


def test_a_small_tensor_does_not_take_the_buffer_that_large_ones_could_share():
    sizes, _ = plan_memory(
        {"scratch": LiveRange(100, 0, 0), "residual": LiveRange(1, 1, 3), "again": LiveRange(100, 2, 2)}
    )
    assert sum(sizes) == 101


def test_more_layers_need_no_more_activations(tmp_path):
    sizes = []
    for layers in (4, 12):
        with infer.load(write_model(tmp_path / f"{layers}.gguf", shape=Shape(layers)), "reference") as model:
            sizes.append(sum(engine_of(model).program.lowered.buffer_sizes))
    assert sizes[0] == sizes[1]
