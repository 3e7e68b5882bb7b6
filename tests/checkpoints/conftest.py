import functools
from pathlib import Path

import pytest

from infer.builtin import infer_checkpoint_readers
from infer.checkpoints import open_checkpoint
from infer_quants import infer_formats


@pytest.fixture(scope="session")
def opened():
    """`open_checkpoint`, with the built-in readers and formats."""
    return functools.partial(open_checkpoint, readers=infer_checkpoint_readers(), formats=infer_formats())


@pytest.fixture(scope="session")
def oracle_models():
    return Path(__file__).parents[1] / "oracle" / "models"
