"""What `infer quantize` says of the files that it wrote."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infer.cli.inspect import count_formats, show_formats
from infer.cli.output import show, show_table
from infer.errors import format_bytes

if TYPE_CHECKING:
    from infer.tools.quantize.plan import Plan, Planner
    from infer.tools.quantize.size_search import Candidate


def file_facts(plan: Plan, hashes: Mapping[Path, str]) -> dict[str, Any]:
    tensors = [tensor for shard in plan.shards for tensor in shard.tensors]
    return {
        "files": [{"path": str(path), "bytes": path.stat().st_size, "sha256": hashes[path]} for path in hashes],
        "manifest": str(plan.manifest),
        "formats": count_formats(sorted(tensors, key=lambda tensor: tensor.format.bits_per_weight)),
        "bits_per_weight": 8 * sum(t.nbytes for t in tensors) / sum(math.prod(t.shape) for t in tensors),
    }


def search_facts(planner: Planner, candidates: Sequence[Candidate]) -> dict[str, Any]:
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


def show_facts(facts: Mapping[str, Any]) -> None:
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
