import signal

import pytest

import infer.model.loading


@pytest.fixture
def during_load(run, monkeypatch):
    """Runs a command in which a function takes the place of loading."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.

    def during_load(function):
        monkeypatch.setattr(infer.model.loading, "load_with", lambda *_: function())
        return run("Hi", "-m", "a")

    yield during_load
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def test_a_second_ctrl_c_does_not_cut_the_cleaning_up_short(during_load):
    cleaned = []

    def load():
        try:
            ctrl_c()
        finally:
            ctrl_c()
            cleaned.append(True)

    assert (during_load(load).status, cleaned) == (130, [True])


def test_a_signal_that_is_ignored_stays_so(during_load):
    def load():
        signal.raise_signal(signal.SIGTERM)
        raise infer.InferError("it went on.")

    usual = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        assert during_load(load).failed(1, "it went on")
    finally:
        signal.signal(signal.SIGTERM, usual)
