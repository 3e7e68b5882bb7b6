from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from infer.cli.choice import ModelChoice
from infer.cli.flags import json_flag, setting_flags
from infer.cli.help import Command
from infer.cli.inspect import count_formats, show_formats
from infer.cli.output import note, progress, show, show_json, show_table
from infer.cli.prompt import read_text
from infer.errors import InferError, NoTokenizer, UsageError, format_bytes

if TYPE_CHECKING:
    from infer.plugins import Plugins
    from infer.tools.quantize.plan import Plan


@click.command(cls=Command)
@click.argument("source")
@click.argument("out", metavar="OUT.gguf", type=click.Path(path_type=Path, readable=False))
@click.option("--format", metavar="NAME", required=True, help="The format of the matrices, such as Q4_0 or Q8_0.")
@click.option("--pure", is_flag=True, help="Put the head in that format too. By default it gets at least 6 bits.")
@click.option("--split", metavar="SIZE", help="Write shards of at most this size, such as 2GiB.")
@click.option("--force", is_flag=True, help="Replace files that exist.")
@click.option("--kl/--no-kl", default=True, help="Measure what it cost, by running both models. On by default.")
@click.option("--file", metavar="FILE", help="The text to measure on, or - for stdin. Default: a short built-in one.")
@click.option("--tokens", metavar="N", type=click.IntRange(min=2), default=2048, help="Most tokens of it to read.")
@click.option("--backend", metavar="NAME", default="auto", help="Where to measure. Default: the best GPU, or the CPU.")
@click.option("--arch", metavar="NAME", help="The architecture, if several could run the model.")
@click.option("--preset", metavar="NAME|FILE", default="exact", help="Settings to measure with. Default: exact.")
@setting_flags
@json_flag
@click.pass_obj
def quantize(
    plugins: Plugins,
    *,
    source: str,
    out: Path,
    format: str,
    pure: bool,
    split: str | None,
    force: bool,
    kl: bool,
    file: str | None,
    tokens: int,
    backend: str,
    arch: str | None,
    preset: str,
    settings: Mapping[str, object],
    as_json: bool,
) -> None:
    """Write a model as GGUF, in another weight format.

    SOURCE is a GGUF file, a Hugging Face folder or a hub id. A manifest for `infer verify` goes beside the result.
    """
    from infer.cli.model_files import protect_inputs
    from infer.host import core_count
    from infer.model.loading import load_with
    from infer.model.quantize.recipe import Quantization
    from infer.placement.devices import choose_device
    from infer.preset_search import resolve_settings
    from infer.tools.quantize.divergence import measure, sample_text
    from infer.tools.quantize.plan import Planner
    from infer.tools.quantize.writing import check_name, check_outputs, write

    if file is not None and not kl:
        raise UsageError("--file is the text to measure on, and --no-kl measures nothing. Leave out one of them.")
    resolved = resolve_settings(plugins, preset, settings)
    if resolved.quantize:
        raise UsageError("the setting quantize converts a model as it loads. Leave it out, and give only --format.")
    limit = _size(split)
    text = sample_text() if file is None else read_text(file)
    if not text:
        raise UsageError(f"{file} has no text to measure on. Give another, or leave out --file.")
    if kl:
        choose_device(plugins, backend, resolved.device)
    out = out.expanduser()
    check_name(out)
    threads = resolved.threads or core_count()
    quantization = Quantization.named(plugins, format, pure=pure)
    planner = Planner(plugins, source, out, arch=arch, split=limit, mmproj=resolved.mmproj, threads=threads)
    plan = planner.plan(quantization)
    planner.recipe(quantization).warn()
    check_outputs(plan, force=force)
    outputs = [*(each.path for each in plan.files), plan.manifest]
    protect_inputs(ModelChoice(plugins, source, backend, arch, preset, settings), outputs)
    with progress("tensors", sum(len(each.tensors) for each in plan.files)) as advance:
        facts = {"format": quantization.mix.name} | _facts(plan, write(plugins, plan, advance))

    if kl:
        note(f"wrote {plan.shards[0].path}; measuring what it cost")
        load = partial(load_with, plugins, backend=backend, arch=arch, preset=preset, given=settings)
        try:
            cost = measure(partial(load, source), partial(load, plan.shards[0].path), text, tokens, out.parent)
        except NoTokenizer:
            note("warning: the cost is not measured, since the model has no tokenizer to read a text with.")
        except InferError as error:
            raise InferError(
                f"{plan.shards[0].path} is written, but its cost cannot be measured (--no-kl skips that): {error}"
            ) from error
        else:
            facts |= {name: value for name, value in asdict(cost).items() if value is not None}
    (show_json if as_json else _show_facts)(facts)


def _size(split: str | None) -> int | None:
    from infer.settings import Bytes, UserModel

    class _Flags(UserModel):
        split: Bytes | None = None

    return _Flags.check("flag", {"split": split}).split


def _facts(plan: Plan, hashes: Mapping[Path, str]) -> dict[str, Any]:
    tensors = [tensor for shard in plan.shards for tensor in shard.tensors]
    return {
        "files": [{"path": str(path), "bytes": path.stat().st_size, "sha256": hashes[path]} for path in hashes],
        "manifest": str(plan.manifest),
        "formats": count_formats(sorted(tensors, key=lambda tensor: tensor.format.bits_per_weight)),
        "bits_per_weight": 8 * sum(t.nbytes for t in tensors) / sum(math.prod(t.shape) for t in tensors),
    }


def _show_facts(facts: Mapping[str, Any]) -> None:
    show_table([(file["path"], format_bytes(file["bytes"])) for file in facts["files"]], numbers=True)
    show(f"{facts['manifest']}\n\nWeights, at {facts['bits_per_weight']:.2f} bits each")
    show_formats(facts["formats"])
    if "tokens" not in facts:
        return
    show(f"\nAgainst the source, over {facts['tokens']:,} tokens")
    if "similarity" in facts:
        show(f"  cosine similarity of embeddings  {facts['similarity']:.6f}")
        return
    rows = {
        "mean KL divergence": f"{facts['kl']:.4g} nats",
        "same top token": f"{facts['same_top']:.1%}",
        "perplexity": f"{facts['perplexity']:.2f}, from {facts['source_perplexity']:.2f}",
    }
    show_table(rows.items(), indent=2)
