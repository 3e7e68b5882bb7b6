"""The peer's side of `benchmarks.embedding`. For each line of JSON, it embeds the texts and prints the seconds."""

import functools
import importlib
import json
import sys
import time

import numpy as np


def main() -> None:
    torch = importlib.import_module("torch")
    load = functools.cache(importlib.import_module("sentence_transformers").SentenceTransformer)
    for job in map(json.loads, sys.stdin):
        torch.set_num_threads(job["threads"])
        model = load(job["model"], device="cpu")
        start = time.perf_counter()
        vectors = model.encode(job["texts"], batch_size=job["batch_size"], normalize_embeddings=True)
        seconds = time.perf_counter() - start
        np.save(job["out"], vectors)
        print(seconds, flush=True)


if __name__ == "__main__":
    main()
