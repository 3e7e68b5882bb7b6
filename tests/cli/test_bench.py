import infer.tools.bench
from infer.engine.job import Timings


def test_it_reports_the_median_after_a_warm_up(ask, monkeypatch):
    calls, seconds = [], [1000, 1, 10, 2]

    def measure(engine, tokenizer, **sizes):
        calls.append(sizes)
        return Timings(100, seconds[0], 10, seconds.pop(0))

    monkeypatch.setattr(infer.tools.bench, "measure", measure)
    record = ask("bench", "--depth", 3, "--batch", 2, "-r", 3, "--json").json
    assert calls == [{"prompt": 256, "tokens": 64, "depth": 3, "batch": 2}] * 4
    assert record.pop("load_s") > 0 and record == {"prefill_tokens_per_s": 50, "decode_tokens_per_s": 5}


def test_it_needs_no_tokenizer_and_leaves_out_an_empty_test(run, edited):
    folder = edited(tokenizer=None, tokenizer_config=None)
    result = run("bench", "-m", folder, "--backend", "reference", "-p", 0, "-n", 2, "-r", 1)
    assert result.status == 0 and "decode" in result.out and "prefill" not in result.out


def test_impossible_sizes_are_refused(ask):
    assert ask("bench", "-p", 0, "-n", 0).failed(2, "nothing to measure")
    assert ask("bench", "--batch", 0).failed(2, "--batch", "infer bench --help")
    assert ask("bench", "--context", 16).failed(2, "Raise --context")
