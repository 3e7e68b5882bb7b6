"""Devices that are smaller, or have less, than the software drivers do."""

import re
from contextlib import closing, contextmanager

import numpy as np
import pytest

import infer
from backends import engine_of, logits_in_steps
from devices import usually_on
from infer.backend import DeviceLost
from infer.compiler.kernel_choice import choose
from infer.compiler.trial import Trial
from infer.engine.engine import BatchEntry
from infer.kernels import Operand, Site
from infer.lang import Schedule
from infer.lang.ir import Let, walk
from infer.ops import Attend, Elementwise, Embed, MatMul, RmsNorm
from infer.ops.elementwise import gelu, soft_cap
from infer.placement.devices import choose_device
from infer.plugins import Plugins
from infer.tensor import Matrix, Rows, Vector
from oracle_cases import MODELS, assert_close, expected
from random_models import FORMATS, Shape, float_tensor, random_ids, write_model


@contextmanager
def one_op(backend, op, *inputs, max_rows=1, **given):
    """Gives a trial of the op, and a function that runs it with the kernel that a model would get."""
    plugins, settings = Plugins(), infer.Settings.check("setting", {"activations": "f32"} | given)
    info = choose_device(plugins, backend, None).restricted(settings)
    with closing(plugins.backends[backend].open(info, settings)) as device:
        specs = [
            Matrix(*each[:2], device.layout(FORMATS[each[2]], multiplied=True)) if isinstance(each, tuple) else each
            for each in inputs
        ]
        widths = op.widths(*(spec.rows if isinstance(spec, Matrix) else spec.width for spec in specs))
        operands = [Operand(f"in{i}", spec) for i, spec in enumerate(specs)]
        site = Site(op, tuple(operands), (Operand("out", Rows(widths[0])),), max_rows, settings)
        trial = Trial(site)
        yield trial, lambda: trial.run(device, choose(site, plugins.kernels(info), info).launches)


def assert_conforms(*arguments, **settings):
    with one_op(*arguments, **settings) as (trial, run):
        trial.check(run(), trial.definition)


def test_gelu_of_large_values_is_the_value_or_zero(gpu):
    x = np.array([[11, -11, 21, -21, 1000, -1000]], np.float32)
    with one_op(gpu, Elementwise(gelu), Rows(6)) as (trial, run):
        for step in trial._steps:
            step.rows[trial.site.inputs.operands[0]] = x
        np.testing.assert_allclose(run()[0][0], np.maximum(x, 0), rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize("op", [Elementwise(gelu), Elementwise(soft_cap, (30.0,))])
def test_every_tanh_has_its_argument_limited(op):
    rows = Operand("x", Rows(1))
    (launch,) = op.launches(Site(op, (rows,), (rows,), 1, infer.Settings()), Schedule(64))
    (tanh,) = (each for each in walk(launch.code.body) if isinstance(each, Let) and each.op == "tanh")
    upper, lower = tanh.args[0], tanh.args[0].args[0]
    assert (upper.op, upper.args[1], lower.op, lower.args[1]) == ("min", 15.0, "max", -15.0)


@usually_on("webgpu")
def test_a_table_larger_than_a_binding_is_split_for_look_ups_and_products(gpu, tmp_path):
    shape = Shape(layers=1, vocab=20_000, tied=True, context=256)
    path, ids = write_model(tmp_path / "model.gguf", shape=shape, formats="F16"), [0, 6666, 6667, 13333, 13334, 19999]
    with infer.load(path, gpu, preset="exact", limits="binding=1MiB") as model:
        lowered = engine_of(model).program.lowered
        assert [node.op.first for node in lowered.graph.nodes if isinstance(node.op, Embed)] == [0, 6667, 13334]
        assert sum(matrix.rows for matrix in lowered.matrices.values() if matrix.rows > 1000) == 20_000
        assert max(lowered.buffer_sizes) <= 2**20
        with infer.load(path, "reference", preset="exact") as reference:
            assert_close(model.logits(ids * 5), reference.logits(ids * 5))


def test_every_matrix_and_the_cache_are_bound_by_the_limit(vulkan, caplog):
    want, path = expected("llama"), MODELS / "llama/model.gguf"
    with infer.load(path, vulkan, preset="exact", limits={"binding": 12 * 1024}) as model:
        assert model.context == 64
        assert "the context is 64 tokens" in caplog.text
        assert_close(model.logits(want["input_ids"]), want["logits"])
    with pytest.raises(infer.InferError, match="Use a context of 64 or less"):
        infer.load(path, vulkan, preset="exact", context=65, limits={"binding": 12 * 1024})
    with pytest.raises(infer.InferError, match=r"a row of .* holds 64 bytes"):
        infer.load(path, vulkan, limits={"binding": 64})


@pytest.mark.parametrize("op", [Embed(96), MatMul()], ids=["look-up", "product"])
def test_rows_that_start_at_unaligned_bytes_are_read_in_place(gpu, op):
    # Row 1 starts at byte 102. Buffers are bound whole, so no device's rule on offsets can be broken.
    assert_conforms(gpu, op, *[Rows(96)] * isinstance(op, MatMul), (2, 96, "Q8_0"), repack=False)


@pytest.mark.parametrize("hidden", ["", "subgroups"])
@pytest.mark.parametrize("length", [1, 31, 33, 257])
def test_reductions_hold_with_and_without_subgroups(gpu, hidden, length):
    assert_conforms(gpu, RmsNorm(1e-3), Rows(length), Vector(length), hide_features=hidden)


@pytest.mark.parametrize("rows", [65_535, 65_536, 262_144])
def test_more_workgroups_than_an_axis_holds_are_folded(vulkan, rows):
    # Rows of two weights get the portable kernel, which has a workgroup for each.
    assert_conforms(vulkan, MatMul(), Rows(2), (rows, 2, "F32"), limits="groups=65535,workgroup=8")


def test_a_folded_grid_leaves_its_surplus_workgroups_idle(gpu):
    assert_conforms(gpu, MatMul(), Rows(2), (50, 2, "F32"), max_rows=3, limits="groups=8")


@pytest.mark.parametrize(
    "settings",
    [
        {"hide_features": "subgroups,int8-dot,f16,matrix"},
        {"limits": "workgroup=32,shared=2KiB,groups=40,bindings=12"},
    ],
    ids=["no features", "small limits"],
)
def test_a_lesser_device_gets_other_kernels_and_the_same_answers(vulkan, settings):
    want = expected("llama-kquants")
    with infer.load(MODELS / "llama-kquants/model.gguf", vulkan, **settings) as model:
        assert_close(logits_in_steps(model, want["input_ids"].tolist(), first=40), want["logits"], "default")
        for choice in engine_of(model).program.lowered.choices.values():
            assert not choice.candidate.needs & set(model.settings.hide_features)
            if "limits" in settings:
                assert all(each.code.workgroup <= 32 and each.code.shared_bytes <= 2048 for each in choice.launches)


@pytest.mark.parametrize("limits", ["shared=2048", "bindings=8"])
def test_buckets_with_different_attention_kernels_share_one_cache(vulkan, limits):
    want = expected("qwen3")
    with infer.load(MODELS / "qwen3/model.gguf", vulkan, preset="exact", limits=limits) as model:
        choices = engine_of(model).program.lowered.choices
        names = {choice.candidate.name for site, choice in choices.items() if isinstance(site.op, Attend)}
        families = {name.split(",")[0] for name in names}
        assert families == {"flash", "portable"} if "shared" in limits else any("separate" in name for name in names)
        assert_close(logits_in_steps(model, want["input_ids"].tolist(), first=40), want["logits"])


def test_one_sequences_nan_stays_out_of_the_others_in_its_step(vulkan, tmp_path):
    table = np.random.default_rng(0).normal(size=(288, 64))
    table[0] = np.nan
    path = write_model(tmp_path / "model.gguf", tensors={"token_embd.weight": float_tensor("token_embd.weight", table)})
    with infer.load(path, vulkan, preset="exact") as model:
        engine, ids = engine_of(model), list(range(1, 12))
        with engine.sequence() as sick, engine.sequence() as well:
            batch = [BatchEntry(sick, [0, 0], 0), BatchEntry(well, ids, len(ids))]
            with engine.step(batch) as logits:
                together = logits.copy()
        assert_close(together, model.logits(ids))


def test_a_workgroup_limit_need_not_be_a_power_of_two(gpu):
    assert_conforms(gpu, RmsNorm(1e-3), Rows(257), Vector(257), limits="workgroup=96")


def test_the_strict_preset_names_the_missing_feature(vulkan):
    with pytest.raises(infer.InferError, match=r"needs subgroups, which .* lacks"):
        infer.load(MODELS / "llama/model.gguf", vulkan, preset="strict", hide_features=["subgroups"])


@pytest.mark.parametrize("depth", [1024, 65_536])
def test_no_submission_passes_the_bound_at_any_depth(vulkan, tmp_path, monkeypatch, depth):
    bound, shape = 50_000_000, Shape(layers=6, context=70_000)
    with infer.load(write_model(tmp_path / "model.gguf", shape=shape), vulkan, limits={"work": bound}) as model:
        engine, submitted = engine_of(model), []
        # The depth is only pretended, so nothing is run: the launches of each submission are weighed instead.
        monkeypatch.setattr(engine.program.device, "record", lambda parts: lambda: submitted.append(parts))
        rows = engine.token_budget(depth)
        with engine.sequence() as table:
            table.length = depth
            with engine.step([BatchEntry(table, random_ids(rows), 0)]):
                pass

    def per_row(launch):
        if launch.code.name == "attention":
            return 2 * 64 * (depth + rows)
        return sum(
            buffer.nbytes // 4 for buffer in launch.arguments if re.search(r"(?<!norm)(?<!embd)\.weight", buffer.label)
        )

    work = [rows * sum(map(per_row, part.launches)) for (part,) in submitted]
    assert len(work) > 1
    assert 0 < max(work) <= bound
    assert rows == min(256, bound // (2 * 64 * (depth + 256)))


def test_a_lost_device_fails_the_request_the_health_check_and_every_later_request(vulkan, monkeypatch):
    def lose(*_):
        raise DeviceLost("the device was lost")

    with infer.load(MODELS / "llama/model.gguf", vulkan, preset="exact") as model:
        assert model.healthy
        with monkeypatch.context() as patch:
            patch.setattr(engine_of(model).program, "read", lose)
            with pytest.raises(infer.InferError, match="was lost"):
                model.generate([1], max_tokens=2)
        assert not model.healthy
        with pytest.raises(infer.InferError, match="was lost"):
            model.logits([1])


@usually_on("vulkan")
def test_a_model_that_does_not_fit_says_so_with_the_sizes(gpu):
    with pytest.raises(infer.InferError, match=r"needs .*iB.*, and memory_limit is 100\.0 KiB"):
        infer.load(MODELS / "llama/model.gguf", gpu, memory_limit="100KiB")


def test_auto_never_takes_a_software_driver(vulkan):
    assert choose_device(Plugins(), "auto", None).kind in ("gpu", "cpu")
