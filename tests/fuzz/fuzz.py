"""Fuzzes one of our parsers with atheris: `python tests/fuzz/fuzz.py PARSER [SECONDS]`.

An input that crashes it, or takes more than 10 s or 2 GiB, is left in the current folder.
"""

import os
import sys
import tempfile
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
with atheris.instrument_imports(include=["infer", "infer_architectures", "infer_bonsai"]):
    from parsers import PARSERS


def main(name: str = "", seconds: str = "60") -> None:
    if name not in PARSERS:
        sys.exit(f"{__doc__}\nThe parsers are: {', '.join(PARSERS)}.")
    folder = Path(tempfile.mkdtemp(prefix="infer-fuzz-"))  # It stays: libFuzzer ends the process itself.
    os.environ["INFER_CACHE_DIR"] = str(folder / "cache")
    (corpus := folder / "corpus").mkdir()
    for number, sample in enumerate(PARSERS[name].samples()):
        (corpus / str(number)).write_bytes(sample)
    limits = f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=2048"
    atheris.Setup([sys.argv[0], *limits, str(corpus)], lambda data: PARSERS[name].run(data, folder))
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
