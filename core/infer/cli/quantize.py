from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from infer.cli.choice import ModelChoice
from infer.cli.flags import json_flag, setting_flags
from infer.cli.help import Command
from infer.cli.imatrix import calibrate, calibration_text
from infer.cli.inspect import count_formats, show_formats
from infer.cli.output import note, progress, show, show_json, show_table
from infer.cli.prompt import name_of, read_text
from infer.errors import InferError, NoTokenizer, UsageError, format_bytes

if TYPE_CHECKING:
    from infer.model.quantize.recipe import Quantization
    from infer.plugins import Plugins
    from infer.tools.quantize.plan import Plan, Planner
    from infer.tools.quantize.size_search import Candidate

_SEARCH_TEXT = "the built-in text"


@click.command(cls=Command)
@click.argument("source")
@click.argument("out", metavar="OUT.gguf", type=click.Path(path_type=Path, readable=False))
@click.option("--format", metavar="NAME", help="A mix of formats, such as Q4_K_M, or one format, such as Q8_0.")
@click.option("--size", metavar="SIZE", help="Find the mix with the least KL that fits in this size, such as 4GiB.")
@click.option("--imatrix", metavar="FILE", help="An importance matrix, from `infer imatrix` or llama-imatrix.")
@click.option("--imatrix-text", metavar="FILE", help="A text to compute an importance matrix from; - is stdin.")
@click.option("--pure", is_flag=True, help="Put all matrices in the base format, the head too.")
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
    format: str | None,
    size: str | None,
    imatrix: str | None,
    imatrix_text: str | None,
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
    """Write a model as GGUF, in other weight formats.

    SOURCE is a GGUF file, a Hugging Face folder or a hub id. A manifest for `infer verify` goes beside the result.
    """
    from infer.checkpoints.imatrix import read_imatrix
    from infer.cli.model_files import protect_inputs
    from infer.host import core_count
    from infer.model.loading import load_with
    from infer.model.quantize.importance import check_imatrix
    from infer.model.quantize.recipe import Quantization
    from infer.placement.devices import first_device
    from infer.preset_search import resolve_settings
    from infer.text import read_tokenizer
    from infer.tools.quantize.divergence import WINDOW, measure, sample_text, windows_of
    from infer.tools.quantize.plan import Planner
    from infer.tools.quantize.runner import Runner
    from infer.tools.quantize.size_search import SizeSearch
    from infer.tools.quantize.writing import check_name, check_outputs, write
    from infer.user_files import refuse_overwriting

    resolved = resolve_settings(plugins, preset, settings)
    problems = {
        "give either --format, such as Q4_K_M, or --size, such as 4GiB.": (format is None) == (size is None),
        "--size chooses a format for each matrix, and --pure gives all one. Leave out --pure.": size and pure,
        "give either --imatrix or --imatrix-text.": imatrix is not None and imatrix_text is not None,
        "stdin can give only one text. Put the other in a file.": file == imatrix_text == "-",
        "--file is the text to measure on, and --no-kl measures nothing. Leave out one of them.": (
            file is not None and not kl and size is None
        ),
        "the setting quantize converts a model as it loads. Leave it out, and give only --format.": resolved.quantize,
        "an adapter is not merged. Leave out --lora, and load the written file with it.": resolved.lora,
    }
    for problem in filter(problems.get, problems):
        raise UsageError(problem)
    limit, target = _sizes(split, size)
    text = sample_text() if file is None else read_text(file)
    if not text:
        raise UsageError(f"{file} has no text to measure on. Give another, or leave out --file.")
    calibration = text if imatrix_text is None else calibration_text([imatrix_text])
    importance = None if imatrix is None else read_imatrix(Path(imatrix).expanduser(), plugins.formats["F32"])
    runs_first = target is not None or imatrix_text is not None
    runner = Runner(plugins, first_device(plugins, backend, resolved), resolved) if kl or runs_first else None
    out = out.expanduser()
    check_name(out)
    named = None if format is None else Quantization.named(plugins, format, pure=pure)
    threads = resolved.threads or core_count()
    planner = Planner(plugins, source, out, arch=arch, split=limit, mmproj=resolved.mmproj, threads=threads)
    if importance:
        check_imatrix(importance, planner.uses)
    search = None if target is None else SizeSearch(planner, target)

    def checked_plan(quantization: Quantization) -> Plan:
        plan = planner.plan(quantization)
        outputs = [*(each.path for each in plan.files), plan.manifest]
        for output in outputs:
            refuse_overwriting(output, filter(None, [imatrix]))
        check_outputs(plan, force=force)
        protect_inputs(ModelChoice(plugins, source, backend, arch, preset, settings), outputs)
        return plan

    quantization = search.smallest if search else named
    assert quantization
    candidates: list[Candidate] = []
    if runner and runs_first:
        checked_plan(quantization)  # What would refuse the result should do so before the model has run for long.
        tokenizer = read_tokenizer(planner.original.checkpoint, plugins.dialects.all)
        if importance is None:
            name = imatrix_text or file or _SEARCH_TEXT
            note(f"computing an importance matrix from {name_of(name)}")
            chunks = None if imatrix_text else math.ceil(tokens / WINDOW)
            importance = calibrate(runner, planner.model, tokenizer, calibration, [name], chunks=chunks)
            check_imatrix(importance, planner.uses)
        if search:
            windows = windows_of(tokenizer, text, tokens, min(WINDOW, runner.context(planner.model)), embeds=False)
            with progress("measurements", search.runs) as advance:
                candidates = search.run(runner, importance, windows, advance)
            quantization = candidates[0].quantization
    quantization = replace(quantization, imatrix=importance)
    plan = checked_plan(quantization)
    planner.recipe(quantization).warn()
    with progress("tensors", sum(len(each.tensors) for each in plan.files)) as advance:
        facts = {"format": quantization.mix.name} | _facts(plan, write(plugins, plan, advance))
    if candidates:
        facts |= _search_facts(planner, candidates)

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


def _sizes(split: str | None, size: str | None) -> tuple[int | None, int | None]:
    from infer.settings import Bytes, UserModel

    class _Flags(UserModel):
        split: Bytes | None = None
        size: Bytes | None = None

    flags = _Flags.check("flag", {"split": split, "size": size})
    return flags.split, flags.size


def _facts(plan: Plan, hashes: Mapping[Path, str]) -> dict[str, Any]:
    tensors = [tensor for shard in plan.shards for tensor in shard.tensors]
    return {
        "files": [{"path": str(path), "bytes": path.stat().st_size, "sha256": hashes[path]} for path in hashes],
        "manifest": str(plan.manifest),
        "formats": count_formats(sorted(tensors, key=lambda tensor: tensor.format.bits_per_weight)),
        "bits_per_weight": 8 * sum(t.nbytes for t in tensors) / sum(math.prod(t.shape) for t in tensors),
    }


def _search_facts(planner: Planner, candidates: Sequence[Candidate]) -> dict[str, Any]:
    recipe = planner.recipe(candidates[0].quantization)
    return {
        "candidates": [
            {"format": each.quantization.mix.name, "bytes": each.nbytes, "kl": each.kl} for each in candidates
        ],
        "matrices": {use.gguf: recipe.format_of(use.stored).name for use in planner.uses if not use.constant},
    }


def _show_search(facts: Mapping[str, Any]) -> None:
    """Show the mixes that were measured, and for each kind of matrix how many have each format in the better."""
    show(f"\nChose the mix {facts['format']!r}")
    rows = [(each["format"], format_bytes(each["bytes"]), f"{each['kl']:.4g}") for each in facts["candidates"]]
    show_table([("mix", "size", "KL"), *rows], indent=2, numbers=True)
    kinds = defaultdict[str, Counter[str]](Counter)
    for name, format in facts["matrices"].items():
        kinds[re.sub(r"^blk\.\d+\.|\.weight$", "", name)][format] += 1
    show("")
    lines = {kind: ", ".join(f"{n} × {name}" for name, n in counts.most_common()) for kind, counts in kinds.items()}
    show_table(lines.items(), indent=2)


def _show_facts(facts: Mapping[str, Any]) -> None:
    show_table([(file["path"], format_bytes(file["bytes"])) for file in facts["files"]], numbers=True)
    show(f"{facts['manifest']}\n\nWeights, at {facts['bits_per_weight']:.2f} bits each")
    show_formats(facts["formats"])
    if "candidates" in facts:
        _show_search(facts)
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
