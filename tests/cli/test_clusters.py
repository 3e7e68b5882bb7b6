"""Any plugin can bring a cluster, with the flags that choose it."""

import json
from contextlib import contextmanager

import click
import pytest

from infer import InferError, hookimpl
from infer.cli.batch import batch
from infer.errors import UsageError
from infer.plugins import Plugins
from oracle_cases import MODELS


class Farm:
    """A plugin, its cluster and its deployment in one. It runs the model in this process."""

    name = "farm"

    def __init__(self, flag="--farm"):
        self.flag = flag
        self.used = []

    @hookimpl
    def infer_clusters(self):
        return [self]

    def options(self):
        return [click.Option([self.flag, "barn"])]

    def deployment(self, values):
        self.barn = values["barn"]
        return self if self.barn else None

    @contextmanager
    def for_batch(self, choice):
        self.used.append(self.barn)
        with choice.load()[0] as model:
            yield model, 1


@pytest.fixture
def run(tmp_path):
    requests = tmp_path / "requests.jsonl"
    requests.write_text('{"prompt": [1], "max_tokens": 1}')

    def run(farm, *flags):
        words = [str(requests), "-m", str(MODELS / "qwen3/model.gguf"), "--backend", "cpu", *flags]
        batch.main(words, obj=Plugins({"farm": farm}), standalone_mode=False)

    return run


@pytest.mark.parametrize("barns", [[], ["red"]])
def test_a_cluster_runs_the_batch_only_if_its_flags_choose_it(run, capsys, barns):
    farm = Farm()
    run(farm, *(f"--farm={barn}" for barn in barns))
    assert farm.used == barns and len(json.loads(capsys.readouterr().out)["token_ids"]) == 1


def test_flags_that_choose_two_clusters_are_refused(run):
    with pytest.raises(UsageError, match="farm and ray"):
        run(Farm(), "--farm", "red", "--ray", "local")


def test_a_flag_that_two_clusters_claim_is_an_error_that_names_both(run):
    with pytest.raises(InferError, match="--replicas is claimed by 'farm' and 'ray'"):
        run(Farm("--replicas"))
