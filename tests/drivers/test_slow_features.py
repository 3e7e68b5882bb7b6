"""A feature that a GPU runs slowly is not chosen. The clock is one that only the card's launches advance."""

from dataclasses import replace

import pytest

from emulated_card import EmulatedCard
from infer.buffers import OutOfMemory
from infer.gpu import GpuDevice
from planted_faults import kernel_names, lower_norm_and_product, uses


@pytest.fixture
def product_on(monkeypatch, tmp_path):
    """The product's kernel, on a card where a launch takes a millisecond, or some other time if it has `dot4`."""
    now = [0.0]
    record = GpuDevice.record
    monkeypatch.setattr("infer.compiler.feature_timing.perf_counter", lambda: now[0])
    monkeypatch.setattr("infer.compiler.feature_timing.MIN_WORK", 1)

    def product_on(milliseconds, **settings):
        def timed_record(device, parts):
            replay = record(device, parts)
            kernels = [launch.code for part in parts for launch in part.launches]

            def timed_replay():
                now[0] += sum(milliseconds if uses(kernel, "dot4") else 1 for kernel in kernels) / 1000
                replay()

            return timed_replay

        monkeypatch.setattr(GpuDevice, "record", timed_record)
        card = replace(EmulatedCard(kind="gpu"), driver=str(tmp_path))
        return kernel_names(lower_norm_and_product(card, hide_features="subgroups", **settings))["MatMul"]

    return product_on


def test_a_slow_feature_is_passed_over_in_every_later_load_too(product_on, caplog):
    caplog.set_level("INFO", "infer")
    assert product_on(3) == "matvec"
    assert "'matvec, int8' is not used on the emulated card: it takes 3.0 times as long as 'matvec'" in caplog.text
    assert product_on(0.5) == "matvec"


@pytest.mark.thorough
def test_a_difference_within_the_noise_changes_nothing(product_on):
    assert product_on(1.1) == "matvec, int8"


@pytest.mark.thorough
def test_a_lack_of_memory_to_time_a_kernel_does_not_fail_the_load(product_on, monkeypatch):
    def full(*_):
        raise OutOfMemory("out of memory")

    monkeypatch.setattr("infer.compiler.trial.Trial.repeater", full)
    assert product_on(3) == "matvec, int8"


@pytest.mark.thorough
def test_no_clock_chooses_a_kernel_under_deterministic(product_on):
    assert product_on(3) == "matvec"
    assert product_on(3, deterministic=True) == "matvec, int8"
