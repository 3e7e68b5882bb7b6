"""Model files: finding them, and opening them without reading their weights."""

from infer.checkpoints.base import Checkpoint, CheckpointReader, CheckpointTranslator, StoredTensor
from infer.checkpoints.files import read_bytes
from infer.checkpoints.sources import open_checkpoint
from infer.checkpoints.views import computed, stacked
from infer.checkpoints.weight_cache import WeightCache

__all__ = [
    "Checkpoint",
    "CheckpointReader",
    "CheckpointTranslator",
    "StoredTensor",
    "WeightCache",
    "computed",
    "open_checkpoint",
    "read_bytes",
    "stacked",
]
