"""Derives eight figures of a card's speed from real plans and machine code, for the Qwen3-8B shape on an H100.

FIGURES are numbers from 1 to 8, or `smaller` for the lesser items. With none, it derives all. They are counts, which
need no card, and they say nothing certain of the speed on one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import click

from benchmarks import command
from benchmarks.machine_code import attention, host, products
from benchmarks.machine_code.figure import Figure, number
from benchmarks.machine_code.smaller import smaller_items
from benchmarks.report import markdown
from infer.errors import InferError

FIGURES: dict[str, Callable[[], Iterator[Figure]]] = {
    "1": attention.least_workgroups,
    "2": attention.prefill_multiply_adds,
    "3": products.down_workgroups,
    "4": attention.bytes_in_flight,
    "5": products.prefill_waves,
    "6": host.sampling_cost,
    "7": products.codebook_instructions,
    "8": products.prologue_share,
}


def _row(key: str, figure: Figure) -> dict[str, str]:
    bound = "at least" if figure.more_is_better else "at most"
    return {
        "#": key,
        "Figure": figure.name,
        "Now": f"{number(figure.value)} {figure.unit}",
        "Target": f"{bound} {number(figure.target)} {figure.unit}",
        "Result": "SHORT" if figure.is_short else "met",
    }


@click.command(cls=command.Command, help=__doc__)
@click.argument("figures", type=click.Choice([*FIGURES, "smaller"]), nargs=-1)
@click.option("--check", is_flag=True, help="Exit with status 1 if a figure is short of its target.")
def main(figures: tuple[str, ...], check: bool) -> None:
    wanted = figures or (*FIGURES, "smaller")
    results = []
    failures = []
    for key in (key for key in FIGURES if key in wanted):
        try:
            results += [(key, figure) for figure in FIGURES[key]()]
        except InferError as error:
            failures.append(f"figure {key} cannot be derived: {error}")
    if results:
        click.echo(markdown([_row(key, figure) for key, figure in results]))
    for key, figure in results:
        if figure.details:
            click.echo("\n  ".join([f"\n{key}. {figure.name}", *figure.details]))
    if failures:
        raise InferError("\n".join(failures))
    if "smaller" in wanted:
        for line in smaller_items():
            click.echo(line)
    if check and any(figure.is_short for _, figure in results):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
