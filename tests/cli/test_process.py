"""What only a real process shows: terminals, signals, pipes and encodings."""

import json
import os
import re
import select
import signal
import subprocess
from subprocess import PIPE

import pytest

pty = pytest.importorskip("pty")

CTRL_A, CTRL_C, CTRL_D = "\x01", "\x03", "\x04"
EDITING = r"\x1b\[\?2004h.*>"
"""The line editor has asked for pastes to be marked, and has drawn its prompt."""
ESCAPE = ["--logit-bias", "215=1000", "--max-tokens", "2"]


class Terminal:
    def __init__(self, command, kind="dumb"):
        self._ours, theirs = pty.openpty()
        environment = os.environ | {"TERM": kind, "PROMPT_TOOLKIT_NO_CPR": "1"}

        def attach():
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell ignores it for jobs in the background.
            os.login_tty(theirs)

        self.process = subprocess.Popen(command, preexec_fn=attach, env=environment)
        self._theirs, self._unread = theirs, b""

    def type(self, text):
        os.write(self._ours, text.encode())

    def expect(self, pattern):
        while not (found := re.search(pattern.encode(), self._unread, re.DOTALL)):
            assert select.select([self._ours], [], [], 60)[0], f"no {pattern!r} in {self._unread!r}"
            self._unread += os.read(self._ours, 4096)
        self._unread = self._unread[found.end() :]
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)
        os.close(self._theirs)


def test_ctrl_c_stops_only_the_reply_which_stays_in_the_history(command, endless):
    with Terminal([*command, *endless]) as terminal:
        prompts = []
        for _ in range(2):
            terminal.expect("\n> ")
            terminal.type("Hello\n")
            terminal.expect("x{40}")
            terminal.type(CTRL_C)
            counts = terminal.expect(r"\[prefill (\d+) tokens at \S+ (?:(\d+) cached, )?decode")
            prompts.append(int(counts[1]) + int(counts[2] or 0))
        assert prompts[1] >= 2 * prompts[0] - 1 + 40  # Each question, one BOS, and the start of the reply.
        terminal.expect("\n> ")
        terminal.type(CTRL_D)
        assert terminal.process.wait(60) == 0


def test_a_line_can_be_edited(command):
    with Terminal([*command, "--raw", "--max-tokens", "1"], "xterm") as terminal:
        terminal.expect(EDITING)
        terminal.type(f"x{CTRL_A}x\r")
        assert terminal.expect(r"\[prefill (\d+) tokens")[1] == b"3"  # BOS, x and x, but no Ctrl-A.
        terminal.expect(EDITING)
        terminal.type(f"dropped{CTRL_C}")
        terminal.expect(EDITING)
        terminal.type(CTRL_D)
        assert terminal.process.wait(20) == 0


def test_a_message_may_have_several_lines_and_comes_back_with_the_arrow(command):
    with Terminal([*command, "--raw", "--max-tokens", "1"], "xterm") as terminal:
        for keys in ("x\x1b\rx\r", "\x1b[A\r", "\x1b[200~x\rx\x1b[201~\r"):  # Alt-Enter, the arrow, and a paste.
            terminal.expect(EDITING)
            terminal.type(keys)
            counts = terminal.expect(r"\[prefill (\d+) tokens at \S+ (?:(\d+) cached, )?decode")
            assert int(counts[1]) + int(counts[2] or 0) == 4  # BOS, x, a line end and x.


def test_control_characters_are_filtered_on_terminals_only(command, ask):
    assert ask("Hi", *ESCAPE).out == "\x1b\x1b\n"
    with Terminal([*command, "Hi", *ESCAPE]) as terminal:
        assert terminal.expect(r"(.*)\[prefill")[1] == b"\r\n"


def test_ctrl_c_ends_a_single_answer_with_130(command, endless):
    with Terminal([*command, "Hi", *endless]) as terminal:
        terminal.expect("xxx")
        terminal.type(CTRL_C)
        assert terminal.process.wait(60) == 130


def test_sigterm_ends_a_chat_in_mid_reply(command, endless):
    with Terminal([*command, *endless]) as terminal:
        terminal.expect("\n> ")
        terminal.type("Hello\n")
        terminal.expect("xxx")
        terminal.process.terminate()
        assert terminal.process.wait(60) == 143


def test_a_batch_that_runs_out_of_room_leaves_whole_lines(command, tmp_path):
    import resource

    output = tmp_path / "out.jsonl"
    done = subprocess.run(
        [*command, "batch", "--max-tokens", "1", "-o", output],
        input=b'"a"\n' * 20,
        capture_output=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # Python would leave a cut `.pyc` for later tests.
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    assert done.returncode == 1 and b"error: cannot write" in done.stderr
    assert {len(json.loads(line)["token_ids"]) for line in output.read_text().splitlines()} == {1}


def test_the_answer_comes_in_utf_8_whatever_the_locale_and_whatever_became_of_stderr(command):
    reading, writing = os.pipe()
    os.close(reading)
    environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}
    flags = ["Hi", "--logit-bias", "127=1000", "--max-tokens", "2"]
    done = subprocess.run([*command, *flags], stdout=PIPE, stderr=writing, env=environment)
    os.close(writing)
    assert (done.returncode, done.stdout.decode()) == (0, "\ufffd\ufffd\n")


def test_a_closed_pipe_ends_quietly(command):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*command, "Hi", "--max-tokens", "4"], stdout=writing, stderr=PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_one_message(command):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*command, "Hi", "--max-tokens", "4"], stdout=full, stderr=PIPE, text=True)
    assert done.returncode == 1 and re.fullmatch("error: cannot write the output: .*\n", done.stderr)


def test_characters_that_stdout_lacks_become_question_marks(command):
    flags = ["Hi", "--logit-bias", "127=1000", "--max-tokens", "2"]  # Half of `é`, which decodes as U+FFFD.
    done = subprocess.run([*command, *flags], capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stdout) == (0, b"??\n")
