from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from infer.cli.choice import ModelChoice
from infer.cli.flags import json_flag, setting_flags
from infer.cli.help import Command
from infer.cli.imatrix import calibrate, calibration_text
from infer.cli.output import note, progress, show_json
from infer.cli.prompt import name_of, read_text
from infer.cli.quantize_report import file_facts, search_facts, show_facts
from infer.errors import InferError, NoTokenizer, UsageError

if TYPE_CHECKING:
    from infer.checkpoints.imatrix import ImportanceMatrix
    from infer.model.quantize.recipe import Quantization
    from infer.plugins import Plugins
    from infer.settings import Settings
    from infer.text import Tokenizer
    from infer.tools.quantize.plan import Plan, Planner
    from infer.tools.quantize.runner import Runner
    from infer.tools.quantize.size_search import Candidate, SizeSearch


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
    /,
    *,
    source: str,
    backend: str,
    arch: str | None,
    preset: str,
    settings: Mapping[str, object],
    as_json: bool,
    **flags: Any,
) -> None:
    """Write a model as GGUF, in other weight formats.

    SOURCE is a GGUF file, a Hugging Face folder or a hub id. A manifest for `infer verify` goes beside the result.
    """
    from infer.library.load_spec import source_of
    from infer.tools.quantize.writing import write

    job = _Job(ModelChoice(plugins, source_of(plugins, source), backend, arch, preset, settings), _Flags(**flags))
    quantization, candidates = job.choose()
    plan = job.checked_plan(quantization)
    job.planner.recipe(quantization).warn()
    with progress("tensors", sum(len(each.tensors) for each in plan.files)) as advance:
        facts = {"format": quantization.mix.name} | file_facts(plan, write(plugins, plan, advance))
    if candidates:
        facts |= search_facts(job.planner, candidates)
    if flags["kl"]:
        facts |= job.cost_of(plan.shards[0].path)
    (show_json if as_json else show_facts)(facts)


@dataclass(frozen=True)
class _Flags:
    """The command's own flags, as they were typed."""

    out: Path
    format: str | None
    size: str | None
    imatrix: str | None
    imatrix_text: str | None
    pure: bool
    split: str | None
    force: bool
    kl: bool
    file: str | None
    tokens: int

    def check(self, settings: Settings) -> None:
        if (self.format is None) == (self.size is None):
            raise UsageError("give either --format, such as Q4_K_M, or --size, such as 4GiB.")
        if self.size is not None and self.pure:
            raise UsageError("--size chooses a format for each matrix, and --pure gives all one. Leave out --pure.")
        if self.imatrix is not None and self.imatrix_text is not None:
            raise UsageError("give either --imatrix or --imatrix-text.")
        if self.file == self.imatrix_text == "-":
            raise UsageError("stdin can give only one text. Put the other in a file.")
        if self.file is not None and not self.kl and self.size is None:
            raise UsageError("--file is the text to measure on, and --no-kl measures nothing. Leave out one of them.")
        if settings.quantize:
            raise UsageError("the setting quantize converts a model as it loads. Leave it out, and give only --format.")
        if settings.lora:
            raise UsageError("an adapter is not merged. Leave out --lora, and load the written file with it.")

    def sizes(self) -> tuple[int | None, int | None]:
        """The bytes of `--split` and of `--size`."""
        from infer.settings import Bytes, UserModel

        class Sizes(UserModel):
            split: Bytes | None = None
            size: Bytes | None = None

        sizes = Sizes.check("flag", {"split": self.split, "size": self.size})
        return sizes.split, sizes.size


class _Job:
    """One run of the command. Its flags and small inputs are checked before the source is downloaded."""

    def __init__(self, choice: ModelChoice, flags: _Flags) -> None:
        from infer.checkpoints.imatrix import read_imatrix
        from infer.host import core_count
        from infer.model.quantize.recipe import Quantization
        from infer.placement.devices import first_device
        from infer.preset_search import resolve_settings
        from infer.tools.quantize.divergence import sample_text
        from infer.tools.quantize.plan import Planner
        from infer.tools.quantize.writing import check_name

        self._choice = choice
        self._flags = flags
        plugins = choice.plugins
        settings = self._settings = resolve_settings(plugins, choice.preset, choice.settings)
        flags.check(settings)
        split, self._size = flags.sizes()
        self._named = None if flags.format is None else Quantization.named(plugins, flags.format, pure=flags.pure)
        self._text = sample_text() if flags.file is None else read_text(flags.file)
        if not self._text:
            raise UsageError(f"{flags.file} has no text to measure on. Give another, or leave out --file.")
        self._calibration = None if flags.imatrix_text is None else calibration_text([flags.imatrix_text])
        path = None if flags.imatrix is None else Path(flags.imatrix).expanduser()
        self._imatrix = None if path is None else read_imatrix(path, plugins.formats["F32"])
        if flags.kl or self._calibration or not self._named:
            first_device(plugins, choice.backend, settings)
        out = flags.out.expanduser()
        check_name(out)
        threads = settings.threads or core_count()
        self.planner: Planner = Planner(
            plugins, choice.source(), out, arch=choice.arch, split=split, mmproj=settings.mmproj, threads=threads
        )

    def choose(self) -> tuple[Quantization, list[Candidate]]:
        """How to quantise, and the candidates that `--size` measured. A bad output is refused before the model runs."""
        from infer.tools.quantize.size_search import SizeSearch

        if self._named:
            if self._calibration:
                self.checked_plan(self._named)
            is_weighted = self._calibration or self._imatrix
            return replace(self._named, imatrix=self._importance() if is_weighted else None), []
        assert self._size is not None
        search = SizeSearch(self.planner, self._size)
        self.checked_plan(search.smallest)
        candidates = self._measured(search)
        return candidates[0].quantization, candidates

    def checked_plan(self, quantization: Quantization) -> Plan:
        from infer.cli.model_files import protect_inputs
        from infer.tools.quantize.writing import check_outputs
        from infer.user_files import refuse_overwriting

        plan = self.planner.plan(quantization)
        outputs = [*(each.path for each in plan.files), plan.manifest]
        for output in outputs:
            refuse_overwriting(output, filter(None, [self._flags.imatrix]))
        check_outputs(plan, force=self._flags.force)
        protect_inputs(self._choice, outputs)
        return plan

    def cost_of(self, path: Path) -> dict[str, Any]:
        """Run the source and the written file, and compare them."""
        from infer.model.loading import load_with
        from infer.tools.quantize.divergence import OnlyScores, measure

        note(f"wrote {path}; measuring what it cost")
        choice = self._choice
        load = partial(
            load_with,
            choice.plugins,
            backend=choice.backend,
            arch=choice.arch,
            preset=choice.preset,
            given=choice.settings,
        )
        try:
            source = partial(load, choice.source())
            cost = measure(source, partial(load, path), self._text, self._flags.tokens, path.parent)
        except NoTokenizer:
            note("warning: the cost is not measured, since the model has no tokenizer to read a text with.")
            return {}
        except OnlyScores as reason:
            note(f"warning: the cost is not measured, since {reason}.")
            return {}
        except InferError as error:
            raise InferError(
                f"{path} is written, but its cost cannot be measured (--no-kl skips that): {error}"
            ) from error
        return {name: value for name, value in asdict(cost).items() if value is not None}

    def _importance(self) -> ImportanceMatrix:
        """The one that was given, or else that of the calibration text, or else that of the text to measure on."""
        from infer.model.quantize.importance import check_imatrix
        from infer.tools.quantize.divergence import WINDOW

        imatrix = self._imatrix
        if imatrix is None:
            name = self._flags.imatrix_text or self._flags.file or "the built-in text"
            note(f"computing an importance matrix from {name_of(name)}")
            text = self._calibration or self._text
            chunks = None if self._calibration else math.ceil(self._flags.tokens / WINDOW)
            imatrix = calibrate(self._runner, self.planner.model, self._tokenizer, text, [name], chunks=chunks)
        check_imatrix(imatrix, self.planner.uses)
        return imatrix

    def _measured(self, search: SizeSearch) -> list[Candidate]:
        from infer.tools.quantize.divergence import WINDOW, windows_of

        window = min(WINDOW, self._runner.context(self.planner.model))
        windows = windows_of(self._tokenizer, self._text, self._flags.tokens, window, embeds=False)
        imatrix = self._importance()
        with progress("measurements", search.runs) as advance:
            return search.run(self._runner, imatrix, windows, advance)

    @cached_property
    def _runner(self) -> Runner:
        from infer.placement.devices import first_device
        from infer.tools.quantize.runner import Runner

        plugins = self._choice.plugins
        return Runner(plugins, first_device(plugins, self._choice.backend, self._settings), self._settings)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        from infer.text import read_tokenizer

        return read_tokenizer(self.planner.original.checkpoint, self._choice.plugins.dialects.all)
