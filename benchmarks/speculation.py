"""What speculation gains where a reply copies from its prompt, and costs where it does not. That needs a real model.

With --scripted, any weights will do: it measures the step that verifies 4 tokens, and the gain when a script makes 50%
or 80% of the guesses right. A Qwen3.5 without a multi-token head gets a random one, so that drafting has its true cost.
"""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

import click

import infer
from benchmarks import command
from benchmarks.report import report
from benchmarks.rounds import Spread, alternate
from benchmarks.scripted_drafts import DEPTH, Script, drafter_for, follow, step_seconds
from infer.errors import InferError

_CODE = """def load_orders(path):
    orders = []
    with open(path) as file:
        for line in file:
            name, count, price = line.strip().split(",")
            orders.append({"name": name, "count": int(count), "price": float(price)})
    return orders


def total_price(orders, discount=0.0):
    total = 0.0
    for order in orders:
        total += order["count"] * order["price"]
    return round(total * (1 - discount), 2)


def print_report(orders):
    for order in sorted(orders, key=lambda order: order["name"]):
        print(order["name"], order["count"], order["price"])
    print("Total:", total_price(orders))
"""
PROMPTS = {
    "copy and edit": f"Rename total_price to order_total, and give all the code back.\n\n```python\n{_CODE}```",
    "free text": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
}


def speed(model: infer.Model, prompt: str, tokens: int, replies: set[str]) -> float:
    stream = model.stream([{"role": "user", "content": prompt}], max_tokens=tokens, temperature=0)
    replies.add(stream.finish().text)
    return stream.timings.decode_tokens_per_s


def scripted_row(path: Path, threads: int, tokens: int, rounds: int) -> dict[str, str]:
    prompt = list(range(DEPTH))
    load = partial(infer.load, path, "cpu", threads=threads)

    def decode(model: infer.Model) -> float:
        stream = model.stream(prompt, max_tokens=tokens, temperature=0, ignore_eos=True)
        if stream.finish().token_ids != reply:
            raise InferError(f"speculation changed the reply of {path}.")
        return stream.timings.decode_tokens_per_s

    with tempfile.TemporaryDirectory() as scratch:
        drafter = drafter_for(path, Path(scratch))
        with load(speculate=drafter) as drafting, load(speculate="off") as plain:
            reply = plain.generate(prompt, max_tokens=tokens, temperature=0, ignore_eos=True).token_ids
            steps = partial(step_seconds, drafting, 3), partial(step_seconds, plain, 0)
            verifying, single = map(Spread.of, alternate(rounds, *steps))
            row = {
                "Model": path.stem,
                "Step, ms": f"{1000 * single.median:.1f}",
                "Verifying 4, in steps": f"{verifying / single:.2f}",
                "Drafts": "cost nothing" if drafter == "ngram" else "by its head",
            }
            for rate in (0.0, 0.5, 0.8):
                follow(drafting, Script(prompt + reply, rate))
                on, off = map(Spread.of, alternate(rounds, partial(decode, drafting), partial(decode, plain)))
                row[f"Gain at {rate:.0%}, scripted"] = f"{on / off:.2f}"
    return row


@click.command(cls=command.Command, help=__doc__)
@command.models
@click.option("--speculate", default="ngram", help="ngram, mtp, or a draft model.")
@click.option("--scripted", is_flag=True, help="Script the acceptance, in place of trying real prompts.")
@command.threads
@click.option("-n", "--tokens", type=command.COUNT, default=200, help="Most tokens in a reply.")
@command.rounds
@command.json_path
def main(
    models: tuple[Path, ...],
    speculate: str,
    scripted: bool,
    threads: int,
    tokens: int,
    rounds: int,
    json_path: Path | None,
) -> None:
    if scripted:
        rows = [scripted_row(path, threads, tokens, rounds) for path in models]
        caption = f"Scripted acceptance, at a depth of {DEPTH} on {threads} threads. Medians of {rounds} rounds."
        report(caption, rows, json_path, results=rows)
        return
    results = {}
    rows = []
    for path in models:
        load = partial(infer.load, path, "cpu", threads=threads)
        with load(speculate=speculate) as drafting, load(speculate="off") as plain:
            for name, prompt in PROMPTS.items():
                replies: set[str] = set()
                before = drafting.load
                runs = alternate(rounds + 1, *(partial(speed, m, prompt, tokens, replies) for m in (drafting, plain)))
                if len(replies) > 1:
                    raise InferError(f"speculation changed the reply of {path} to the prompt {name!r}.")
                results[f"{path.stem}, {name}"] = on, off = tuple(Spread.of(side[1:]) for side in runs)
                drafted = drafting.load.draft_tokens - before.draft_tokens
                accepted = drafting.load.accepted_tokens - before.accepted_tokens
                rows.append(
                    {
                        "Model": path.stem,
                        "Prompt": name,
                        "Off, tokens/s": f"{off.median:.1f}",
                        "On, tokens/s": f"{on.median:.1f}",
                        "Ratio": f"{on / off:.2f}",
                        "Right guesses": f"{accepted // (rounds + 1)} of {drafted // (rounds + 1)}",
                    }
                )
    caption = f"Greedy decode with {speculate}, on {threads} threads. Medians of {rounds} rounds after a warm-up."
    report(caption, rows, json_path, results=results)


if __name__ == "__main__":
    main()
