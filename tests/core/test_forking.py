"""A forked child answers or raises a clear error, exits by the ordinary way, and leaves its parent unharmed."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest

from devices import require
from random_models import Shape, write_model

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")

PRELUDE = """
import os, sys, threading
from contextlib import contextmanager
import infer

path, backend = sys.argv[1:]
model = infer.load(path, backend, threads=2)

def reply(model):
    return model.generate("Hello", max_tokens=4, temperature=0, ignore_eos=True).token_ids

expected = reply(model)

def in_child(*calls):
    '''Prints what comes of each call.'''
    sys.stdout.flush()
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    for call in calls:
        try:
            print("same" if call() == expected else "different")
        except infer.InferError as error:
            print(error)
    model.close()
    sys.exit()

@contextmanager
def paused(work):
    '''Another thread runs work(pause), and stays in its pause for as long as the block lasts in the parent.'''
    arrived, released = threading.Event(), threading.Event()
    thread = threading.Thread(target=work, args=[lambda: (arrived.set(), released.wait())])
    thread.start()
    arrived.wait()
    yield
    released.set()
    thread.join()

inherited, fresh = (lambda: reply(model)), (lambda: reply(infer.load(path, backend)))
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("forking") / "model.gguf")


def outcomes(file, program, backend="cpu"):
    """The lines that a program prints. Its parent must still give the same reply afterwards."""
    source = PRELUDE + textwrap.dedent(program) + "\nassert reply(model) == expected"
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", source, file, backend]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=200)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, err
    assert "Traceback" not in err
    return out.splitlines()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_child_of_an_idle_model_answers_and_one_forked_during_a_step_can_load_its_own(file, backend):
    program = """
        in_child(inherited)

        def generate(pause):
            program = model._engine.program
            def start(order):
                del program.start
                pause()
                return program.start(order)
            program.start = start
            print("same" if reply(model) == expected else "different")

        with paused(generate):
            in_child(inherited, fresh)
    """
    idle, busy, own, parents = outcomes(file, program, backend)
    assert idle == own == parents == "same"
    assert "forked while another thread was running the model" in busy


def test_a_child_forked_between_steps_drops_its_parents_requests(file):
    program = """
        stream = model.stream("Hi", ignore_eos=True, max_tokens=50, logit_bias={97: 100})
        next(stream)

        def hold_locks(pause):
            with model._batcher._leading, model._batcher._changed:
                pause()

        with paused(hold_locks):
            in_child(inherited, stream.finish)
        print(len(stream.finish().token_ids))
    """
    answer, stream, parents = outcomes(file, program)
    assert (answer, parents) == ("same", "50")
    assert "before this process was forked" in stream


def test_the_tokenizers_locks_are_free_in_a_child(file):
    program = """
        def hold_locks(pause):
            with model.tokenizer._lock, model.tokenizer._vocabulary._state._lock:
                pause()

        with paused(hold_locks):
            in_child(lambda: model.generate("Hi", max_tokens=2, json_schema={"type": "integer"}) and reply(model))
    """
    assert outcomes(file, program) == ["same"]


def test_a_child_compiles_a_grammar_that_its_parent_was_compiling(file):
    program = """
        from infer.text.grammar_cache import GrammarCache
        grammars = GrammarCache()

        with paused(lambda pause: grammars.get("key", pause)):
            in_child(lambda: grammars.get("key", inherited))
    """
    assert outcomes(file, program) == ["same"]


def test_a_child_forked_while_another_model_loads_can_load_and_spares_the_cache(file):
    program = """
        import infer_cpu.device
        from infer.cache import cached_file

        def load(pause):
            usual = infer_cpu.device.ThreadPool
            def build(path):
                infer_cpu.device.ThreadPool = usual
                pause()
                path.write_text("built")
            def start(*arguments):
                print(cached_file("forking", os.urandom(8).hex(), build).parent.parent.name)
                return usual(*arguments)
            infer_cpu.device.ThreadPool = start
            fresh()

        with paused(load):
            in_child(inherited, fresh)
    """
    assert outcomes(file, program) == ["same", "same", "forking"]


def test_a_child_forked_during_an_import_is_refused(file, tmp_path):
    (tmp_path / "slow.py").write_text("import __main__\n__main__.pause_import()")
    program = f"""
        sys.path.append({str(tmp_path)!r})

        def import_slowly(pause):
            globals()["pause_import"] = pause
            import slow

        with paused(import_slowly):
            in_child(inherited, fresh)
    """
    assert ["importing a module" in line for line in outcomes(file, program)] == [True, True]


@pytest.mark.thorough
def test_a_fork_does_not_strand_the_parent_in_a_threaded_numpy_product(tmp_path):
    file = write_model(tmp_path / "wide.gguf", shape=Shape(width=1024, mlp_width=4096))
    program = """
        busy = threading.Thread(target=lambda: model.generate("x" * 200, max_tokens=20, ignore_eos=True))
        busy.start()
        while busy.is_alive():
            in_child()
    """
    assert outcomes(file, program, "reference") == []


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["opencl", "vulkan", "webgpu"])
def test_a_child_leaves_a_gpu_to_its_parent(file, backend):
    require(backend)
    program = """
        in_child(inherited, fresh, lambda: reply(infer.load(path, "cpu")) and expected)
        busy = threading.Thread(target=lambda: model.generate("x", max_tokens=60, ignore_eos=True))
        busy.start()
        in_child(inherited)
        busy.join()
    """
    inherited, fresh, on_cpu, busy = outcomes(file, program, backend)
    assert all("forked" in line and "spawn" in line for line in (inherited, fresh, busy))
    assert on_cpu == "same"
