"""The candidates for attention."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from infer.backend import DeviceInfo
from infer.gpu import attention
from infer.gpu.variants import Variants, schedule_for, with_subgroups, with_variants
from infer.kernels import Candidate
from infer.ops import Attend
from infer.tensor import PAGE

SOFTWARE_TOKENS = 2
"""Most tokens in a workgroup of attention on a software driver, which takes several times as long to compile more."""
_ATTENTION_VARIANTS: Variants = {f"about {count} workgroups": {"workgroups": count} for count in (64, 1024)}
_ATTENTION_VARIANTS |= {f"{count} queries together": {"queries": count} for count in (2, 4)}


def attention_candidates(device: DeviceInfo) -> list[Candidate]:
    return [with_variants(each, _ATTENTION_VARIANTS) for each in _flash_candidates(device)]


def _flash_candidates(device: DeviceInfo) -> Iterator[Candidate]:
    max_tokens = SOFTWARE_TOKENS if device.kind == "software" else attention.QUERIES
    plan = partial(attention.flash_attention, schedule=schedule_for(device, subgroups=False), max_tokens=max_tokens)
    options = frozenset({"rotary", "cap", "causal"})
    # Storing a lone token's key in the same launch takes more bindings than the smallest devices have.
    for name, rank, fuse in (("flash", 12, True), ("flash, separate store", 10, False)):
        flash = Candidate(name, Attend, partial(plan, fuse=fuse), rank, accepts=attention.fits, options=options)
        yield flash
        if schedule_for(device).subgroup <= PAGE:
            yield with_subgroups(flash, device)
