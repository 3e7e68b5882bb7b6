import subprocess
import sys
from importlib.metadata import version

import pytest

from flag_fields import fields_of
from infer import Model, Settings
from infer.cli.flags import saved_fields
from infer.engine.options import Options


@pytest.fixture
def given(ask, spy):
    """The settings and the options that some flags lead to."""
    streams = spy(Model, "stream")

    def given(*flags):
        result = ask("Hi", "--max-tokens", 1, *flags)
        assert result.status == 0, result.err
        model, _, options = streams[-1]
        return model.settings, options

    return given


@pytest.mark.parametrize(
    ("command", "models"), [([], [Settings, Options]), (["bench"], [Settings]), (["inspect"], [Settings])]
)
def test_every_field_is_a_flag_listed_after_the_common_ones(run, command, models):
    text = run(*command, "--help").out
    for name in (name for model in models for name in model.model_fields):
        assert text.index(f"  --{name.replace('_', '-')} ") > text.index("--json")


def test_flags_become_typed_values(given):
    settings, options = given(
        *("--no-repack", "--memory-limit", "1GiB", "--kv-dtype", "f32", "--seed", -3, "--ignore-eos"),
        *("--stop", r"\n", "--stop", "--debug", "--logit-bias", "5=-inf", "--logit-bias", "7=1.5"),
    )
    assert (settings.repack, settings.memory_limit, settings.kv_dtype) == (False, 2**30, "f32")
    assert options == {
        "max_tokens": 1,
        "seed": -3,
        "ignore_eos": True,
        "stop": ("\\n", "--debug"),
        "logit_bias": {5: float("-inf"), 7: 1.5},
    }


def test_only_flags_that_are_set_override_presets_and_the_models_defaults(given):
    settings, options = given("--preset", "exact", "--kv-dtype", "f16")
    assert (settings.activations, settings.kv_dtype, settings.repack, options) == (
        "f32",
        "f16",
        True,
        {"max_tokens": 1},
    )
    assert given("--preset", "deterministic")[0].deterministic
    assert not given("--preset", "deterministic", "--no-deterministic")[0].deterministic


def test_a_flags_value_is_not_taken_for_a_subcommand(given):
    assert given("--stop", "doctor")[1]["stop"] == ("doctor",)


def test_flags_may_come_before_a_subcommand(run, gguf):
    assert run("--backend", "reference", "--json", "inspect", gguf).json["backend"] == "reference"


def test_version(run):
    assert run("--version").out == f"infer {version('infer-framework')}\n"


def test_help_imports_nothing_that_runs_a_model():
    script = "import sys, infer.cli; infer.cli.main(['--help']); print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert all(f"\n  {name} " in done.stdout for name in ("bench", "doctor", "inspect"))
    modules = set(done.stderr.split())
    libraries = {name.partition(".")[0] for name in modules if not name.startswith(("infer", "_"))}
    at_start = subprocess.check_output([sys.executable, "-c", "import sys; print(*sys.modules)"], text=True).split()
    assert libraries - sys.stdlib_module_names - {name.partition(".")[0] for name in at_start} == {"click", "pluggy"}
    assert not {"infer.model.loading", "infer.backend", "asyncio", "ctypes", "subprocess"} & modules


@pytest.mark.parametrize("group", ["settings", "options"])
def test_the_saved_flags_are_those_of_the_fields(group):
    assert saved_fields(group) == fields_of(group), "run: python tests/support/flag_fields.py"


def test_a_plugin_adds_a_subcommand_with_its_own_exit_status(run, install):
    install(
        "greeter",
        """
        import click

        @click.command(help="Say hello.")
        @click.argument("name")
        def greet(name):
            click.echo(f"Hello, {name}")
            click.get_current_context().exit(3)

        @hookimpl
        def infer_commands():
            return [greet]
        """,
    )
    result = run("greet", "Ada", "--debug")
    assert (result.status, result.out) == (3, "Hello, Ada\n")
    assert "Say hello." in run("--help").out
