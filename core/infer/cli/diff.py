"""`infer diff`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import click

from infer.cli.choice import ModelChoice, model_flags
from infer.cli.flags import count_flag, json_flag
from infer.cli.help import Command
from infer.cli.output import note, show, show_json, show_table
from infer.cli.prompt import read_piped
from infer.cli.subject import Subject, subject_flags
from infer.errors import UsageError

if TYPE_CHECKING:
    from infer.model.model import Model
    from infer.tools.diff import Gap

_SHARED = ("context", "mmproj", "image_tokens", "threads")
"""The settings that the baseline takes too."""
_RANDOM_TOKENS = 24
_WORST = 5
_ABOUT_SAVED = (
    "Saved states mislead if they were made in less than float32 (raise --tolerance), with images (give --image), or "
    "from a folder and inside a layer while this is GGUF, which orders some rows differently."
)


@click.command(cls=Command)
@model_flags
@subject_flags
@click.option("--against", metavar="BACKEND|FILE", help="The baseline's backend, or an .npz file of saved states.")
@click.option("--against-preset", metavar="NAME|FILE", help="The baseline's preset. Default: the same.")
@click.option("--tolerance", type=click.FloatRange(0), metavar="X", help="Default: 0.001 in float32, else 0.1.")
@count_flag("--decode", default=2, least=0, about="How many of the last tokens go one by one.")
@click.option("--all", "show_all", is_flag=True, help="List every stage, not only the worst.")
@json_flag
def diff(
    *,
    choice: ModelChoice,
    subject: Subject,
    against: str | None,
    against_preset: str | None,
    tolerance: float | None,
    decode: int,
    show_all: bool,
    as_json: bool,
) -> None:
    """Name the first op where two runs part ways.

    The baseline is another backend, another preset, or saved states; by default, the reference backend. Each op is
    given the baseline's inputs, so that errors do not add up. The exit status is 1 if one is out of tolerance.

    \b
      infer diff -m model.gguf --backend vulkan "Some text"
      infer diff -m model.gguf --backend cpu --against-preset exact
      infer diff -m folder --preset exact --against states.npz
    """
    from infer.tools.diff import compare, record, usual_tolerance
    from infer.tools.saved_states import Saved

    if tolerance is not None and not math.isfinite(tolerance):
        raise UsageError(f"--tolerance cannot be {tolerance}: it should be a finite number.")
    if against is not None and against not in choice.plugins.backends.names and ("." in against or "/" in against):
        if subject.given is not None or against_preset is not None:
            raise UsageError(f"{against} has its own tokens and values. Leave out the prompt and --against-preset.")
        saved, label, sides = Saved.read(against), against, []
        subject, choice = replace(subject, given=saved.token_ids), _with_fusion_off(choice)
    else:
        subject = replace(subject, given=subject.given or read_piped(subject.images) or None)
        saved, other = None, _baseline(choice, against, against_preset)
        with other.load(sound=False)[0] as model:
            subject = _with_tokens(subject, model)
            baseline = record(model._engine, subject.prompt(model), decode)
        label, sides = f"{model.backend} under {other.preset}", [model.settings]
    with choice.load(sound=False)[0] as model:
        if saved:
            baseline = saved.baseline(model._engine.local.partitioned)
        gaps = compare(model._engine, prompt := subject.prompt(model), baseline, decode)

    tolerance = usual_tolerance(model.settings, *sides) if tolerance is None else tolerance
    first = next((gap for gap in gaps if gap.exceeds(tolerance)), None)
    if as_json:
        show_json({"tolerance": tolerance, "first": first and asdict(first), "stages": list(map(asdict, gaps))})
    else:
        note(f"{model.backend} under {choice.preset}, against {label}: {len(gaps)} stages, {len(prompt.ids)} tokens")
        _show(gaps, first, tolerance, show_all=show_all)
        if saved and first and not first.not_finite:
            since = f"after {gaps[at - 1].stage}" if (at := gaps.index(first)) else "before it"
            note(f"Only saved stages are compared, so the fault may be anywhere {since}, or in the forward itself.")
            note(_ABOUT_SAVED)
    if first:
        raise click.exceptions.Exit(1)


def _with_fusion_off(choice: ModelChoice) -> ModelChoice:
    """A fused kernel makes a layer's output and the next norm at once, so the norm would miss the saved output."""
    return replace(choice, settings={"fuse": False, **choice.settings})


def _baseline(choice: ModelChoice, backend: str | None, preset: str | None) -> ModelChoice:
    """It sees the same tokens, whether flags or a preset decide them."""
    from infer.placement.devices import choose_device

    if backend not in choice.plugins.backends.names and backend in choice.plugins.presets.names:
        raise UsageError(f"{backend} is a preset, not a backend. Use --against-preset.")
    _, info, tested = choice.trace()
    backend = backend or (info.backend if preset else "reference")
    settings = {name: getattr(tested, name) for name in _SHARED} | {"fuse": False, "speculate": "off"}
    if backend == info.backend:
        settings["device"] = info.id
    else:  # The preset may describe the other side's device.
        best = choose_device(choice.plugins, backend, None).id
        settings |= {"device": best, "limits": (), "hide_features": (), "memory_limit": 2**63}
    return replace(choice, backend=backend, preset=preset or choice.preset, settings=settings)


def _with_tokens(subject: Subject, model: Model) -> Subject:
    from infer.tools.timing import random_tokens

    if subject.given is None and subject.images:
        raise UsageError("--image needs a prompt. Give one.")
    given = subject.given or random_tokens(min(_RANDOM_TOKENS, model.context), model.vocab_size)
    return replace(subject, given=given)


def _show(gaps: Sequence[Gap], first: Gap | None, tolerance: float, *, show_all: bool) -> None:
    worst = {first, *sorted(gaps, key=lambda gap: -gap.error)[:_WORST]}
    rows = [
        (gap.stage, gap.op, gap.kernel, gap.position, "not finite" if gap.not_finite else f"{gap.error:.2e}")
        for gap in gaps
        if show_all or gap in worst
    ]
    show_table([("stage", "op", "kernel", "token", "error"), *rows])
    if first is None:
        return show(f"\nThey agree: no stage is off by more than {tolerance:g}.")
    where = f"{first.stage} ({first.op}, kernel {first.kernel!r}), at token {first.position}"
    if first.not_finite:
        whose = {"run": "this run", "baseline": "the baseline", "both": "both runs"}[first.not_finite]
        return show(f"\nThe first NaN or infinity is in {where}, in {whose}.")
    show(f"\nThey first part ways in {where}: it is off by {first.error:.3g}, and {tolerance:g} is allowed.")
