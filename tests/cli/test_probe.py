import numpy as np

from oracle_cases import assert_close, description, expected


def test_it_saves_what_it_summarises(ask, tmp_path):
    flags = "--preset", "exact", "--stage", "gate,logits", "--layers", "1", "--tokens", "-3:", "--decode", 2
    facts = ask("probe", "--raw", description("llama")["prompt"], *flags, "-o", tmp_path / "a.npz", "--json").json
    with np.load(tmp_path / "a.npz") as saved:
        assert list(facts["stages"]) == ["layers.1.gate", "logits"]
        assert facts["stages"]["layers.1.gate"]["max"] == saved["layers.1.gate"].max()
        assert_close(saved["logits"], expected("llama")["logits"][-3:])


def test_a_few_values_are_printed(ask):
    out = ask("probe", "--ids", "[5, 6]", "--stage", "embedding", "--tokens", "0", "--dims", "0").out
    heading, row = (line.split() for line in out.splitlines())
    assert (heading[-1], row[:2]) == ("values", ["embedding", "1×1"])
    assert abs(float(row[-1]) / float(row[heading.index("mean")]) - 1) < 1e-4


def test_stages_are_listed_without_loading(ask, no_loading):
    names = ask("probe", "--list").out.split()
    assert (names[0], names[-2:]) == ("embedding", ["norm", "logits"]) and "layers.0.attend" in names


def test_mistakes(ask, tmp_path):
    assert ask("probe", "--ids", "1,x").failed(2, "token ids")
    assert ask("probe", "--ids", "1", "text").failed(2, "Leave out one")
    assert ask("probe", "--ids", "1", "-o", tmp_path / "no" / "a.npz").failed(1, "cannot write")


def test_piped_text_is_added_and_an_earlier_output_is_replaced(ask, tmp_path):
    (tmp_path / "a.npz").write_text("old")
    ask("probe", "--raw", "one", "-o", tmp_path / "a.npz", stdin=b"two")
    with np.load(tmp_path / "a.npz") as saved:
        assert saved["input_ids"].tolist() == ask("probe", "--raw", "one\n\ntwo", "--json").json["token_ids"]
