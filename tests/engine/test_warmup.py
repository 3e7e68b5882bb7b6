import pytest

import infer
from devices import usable
from infer.runtime.device_state import DeviceState
from oracle_cases import MODELS, description, expected, images_of


@pytest.mark.parametrize(("backend", "case"), [("vulkan", "llama"), ("reference", "qwen3vl")])
def test_no_request_is_the_first_to_run_a_kernel(backend, case, monkeypatch):
    def submissions(device_state, partitions, rows):
        buckets = ((name, device_state.segments[name].bucket(count)) for name, count in rows.items())
        recorded.update((device_state.lowered.graph.has_pooling, *bucket) for bucket in buckets)
        return original(device_state, partitions, rows)

    recorded, original = set(), DeviceState._bound_groups
    monkeypatch.setattr(DeviceState, "_bound_groups", submissions)
    with usable(backend), infer.load(MODELS / case / "model.gguf", backend) as model:
        model.warm_up()
        warmed, images = set(recorded), images_of(case)
        for _ in range(2):
            reply = model.generate(description(case)["prompt"], images=images, max_tokens=3, temperature=0)
        for count in (2, 20, 70):
            model.logits([7] * count)
    assert recorded == warmed
    assert reply.token_ids == expected(case)["greedy_ids"][:3].tolist()


def test_a_tower_that_cannot_run_is_warned_of_and_text_still_works(caplog):
    with infer.load(MODELS / "qwen3vl/model.gguf", "cpu", limits="binding=16KiB", context=32) as model:
        model.warm_up()
        assert len(model.generate([1, 2], max_tokens=2, ignore_eos=True).token_ids) == 2
    assert "the vision tower does not run" in caplog.text
