from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import click

from infer.cli.choice import ModelChoice, model_flags
from infer.cli.debug_input import DebugInput, input_flags
from infer.cli.flags import count_flag, json_flag
from infer.cli.help import Command
from infer.cli.output import note, show, show_json, show_table
from infer.cli.prompt import read_piped
from infer.errors import UsageError

if TYPE_CHECKING:
    from infer.model.model import Model
    from infer.tools.diff import StageDiff

_SHARED_SETTINGS = ("context", "mmproj", "lora", "image_tokens", "threads")
"""The settings that the baseline takes too."""
_RANDOM_TOKENS = 24
_WORST = 5
_ABOUT_SAVED = (
    "Saved states mislead if they were made in less than float32 (raise --tolerance), with images (give --image), or "
    "from a folder and inside a layer while this is GGUF, which orders some rows differently."
)


@click.command(cls=Command)
@model_flags
@input_flags
@click.option("--against", metavar="BACKEND|FILE", help="The baseline's backend, or an .npz file of saved states.")
@click.option("--against-preset", metavar="NAME|FILE", help="The baseline's preset. Default: the same.")
@click.option("--tolerance", type=click.FloatRange(0), metavar="X", help="Default: 0.001 in float32, else 0.1.")
@count_flag("--decode", default=2, least=0, about="How many of the last tokens go one by one.")
@click.option("--all", "show_all", is_flag=True, help="List every stage, not only the worst.")
@json_flag
def diff(
    *,
    choice: ModelChoice,
    debug_input: DebugInput,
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
    from infer.tools.saved_states import SavedStates

    if tolerance is not None and not math.isfinite(tolerance):
        raise UsageError(f"--tolerance cannot be {tolerance}: it should be a finite number.")
    saved = None
    sides = []
    if against is not None and against not in choice.plugins.backends.names and ("." in against or "/" in against):
        if debug_input.given is not None or against_preset is not None:
            raise UsageError(f"{against} has its own tokens and values. Leave out the prompt and --against-preset.")
        saved = SavedStates.read(against)
        label = against
        debug_input = replace(debug_input, given=saved.token_ids)
        # A fused kernel makes a layer's output and the next norm at once, so the norm would miss the saved output.
        choice = replace(choice, settings={"fuse": False, **choice.settings})
    else:
        debug_input = replace(debug_input, given=debug_input.given or read_piped(debug_input.images) or None)
        other = _baseline(choice, against, against_preset)
        with other.load(allow_nan=True)[0] as model:
            debug_input = _with_tokens(debug_input, model)
            baseline = record(model._engine, debug_input.prompt(model), decode)
        label = f"{model.backend} under {other.preset}"
        sides.append(model.settings)
    with choice.without_default_head().load(allow_nan=True)[0] as model:
        if saved:
            baseline = saved.baseline(model._engine.local.partitioned)
        prompt = debug_input.prompt(model)
        diffs = compare(model._engine, prompt, baseline, decode)

    tolerance = usual_tolerance(model.settings, *sides) if tolerance is None else tolerance
    first = next((each for each in diffs if each.exceeds(tolerance)), None)
    if as_json:
        show_json({"tolerance": tolerance, "first": first and asdict(first), "stages": list(map(asdict, diffs))})
    else:
        note(f"{model.backend} under {choice.preset}, against {label}: {len(diffs)} stages, {len(prompt.ids)} tokens")
        _show(diffs, first, tolerance, show_all=show_all)
        if saved and first and not first.not_finite:
            since = f"after {diffs[diffs.index(first) - 1].stage}" if first is not diffs[0] else "before it"
            note(f"Only saved stages are compared, so the fault may be anywhere {since}, or in the forward itself.")
            note(_ABOUT_SAVED)
    if first:
        raise click.exceptions.Exit(1)


def _baseline(choice: ModelChoice, backend: str | None, preset: str | None) -> ModelChoice:
    """Choose the baseline's model, so that it sees the same tokens whether flags or a preset decide them."""
    from infer.placement.devices import choose_device

    if backend not in choice.plugins.backends.names and backend in choice.plugins.presets.names:
        raise UsageError(f"{backend} is a preset, not a backend. Use --against-preset.")
    _, info, tested = choice.trace()
    backend = backend or (info.backend if preset else "reference")
    settings = {name: getattr(tested, name) for name in _SHARED_SETTINGS} | {"fuse": False, "speculate": "off"}
    if backend == info.backend:
        settings["device"] = info.id
    else:  # The preset may describe the other side's device.
        best = choose_device(choice.plugins, backend, None).id
        settings |= {"device": best, "limits": (), "hide_features": (), "memory_limit": 2**63}
    return replace(choice, backend=backend, preset=preset or choice.preset, settings=settings)


def _with_tokens(debug_input: DebugInput, model: Model) -> DebugInput:
    from infer.tools.timing import random_tokens

    if debug_input.given is None and debug_input.images:
        raise UsageError("--image needs a prompt. Give one.")
    given = debug_input.given or random_tokens(min(_RANDOM_TOKENS, model.context), model.vocab_size)
    return replace(debug_input, given=given)


def _show(diffs: Sequence[StageDiff], first: StageDiff | None, tolerance: float, *, show_all: bool) -> None:
    worst = {first, *sorted(diffs, key=lambda each: -each.error)[:_WORST]}
    rows = [
        (each.stage, each.op, each.kernel, each.position, "not finite" if each.not_finite else f"{each.error:.2e}")
        for each in diffs
        if show_all or each in worst
    ]
    show_table([("stage", "op", "kernel", "token", "error"), *rows])
    if first is None:
        return show(f"\nThey agree: no stage is off by more than {tolerance:g}.")
    where = f"{first.stage} ({first.op}, kernel {first.kernel!r}), at token {first.position}"
    if first.not_finite:
        whose = {"run": "this run", "baseline": "the baseline", "both": "both runs"}[first.not_finite]
        return show(f"\nThe first NaN or infinity is in {where}, in {whose}.")
    show(f"\nThey first part ways in {where}: it is off by {first.error:.3g}, and {tolerance:g} is allowed.")
