import logging
import re
import shutil
import sys
import warnings

import pytest

import infer.model.loading

STEERING = "\x1b]0;title\x07\x9b2J\r\x08!"
HARMLESS = "]0;title2J!"


@pytest.fixture
def on_terminal(run, monkeypatch):
    """Runs a command line whose streams are terminals, and gives all that they got."""

    def on_terminal(*arguments, **keywords):
        for stream in (sys.stdout, sys.stderr):
            monkeypatch.setattr(stream, "isatty", lambda: True)
        monkeypatch.setenv("TERM", "dumb")  # So that we draw nothing ourselves.
        result = run(*arguments, **keywords)
        assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", result.out + result.err)
        return result.out + result.err

    return on_terminal


@pytest.mark.parametrize("command", [["Hi"], ["probe", "Hi"], ["diff", "Hi"], ["batch"]])
def test_a_template_cannot_steer_the_terminal_through_its_error(on_terminal, edited, command):
    folder = edited()
    template = f"{{{{ raise_exception({STEERING!r}) }}}}"
    (folder / "chat_template.jinja").write_text(template)
    request = b'{"messages": [{"role": "user", "content": "Hi"}]}'
    assert "]0;title" in on_terminal(*command, "-m", folder, "--backend", "reference", stdin=request)


@pytest.mark.skipif(sys.platform == "win32", reason="has no such names")
@pytest.mark.parametrize("command", [["inspect"], ["verify"], ["--debug", "verify"]])
def test_nor_can_a_file_through_its_name(on_terminal, gguf, tmp_path, command):
    assert HARMLESS in on_terminal(*command, shutil.copy(gguf, tmp_path / f"{STEERING}.gguf"))


@pytest.mark.filterwarnings("always")
def test_nor_can_a_library_through_its_warnings(on_terminal, monkeypatch):
    def load(*_):
        warnings.warn(STEERING, stacklevel=1)
        logging.Logger("library").warning(STEERING)
        raise RuntimeError(STEERING)

    monkeypatch.setattr(infer.model.loading, "load_with", load)
    assert on_terminal("Hi", "-m", "a").startswith(2 * f"warning: {HARMLESS}\n" + "error: unexpected")
