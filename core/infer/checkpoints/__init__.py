"""Model files: finding them, and opening them without reading their weights."""

from infer.checkpoints.base import Checkpoint, CheckpointReader, StoredTensor
from infer.checkpoints.sources import open_checkpoint

__all__ = ["Checkpoint", "CheckpointReader", "StoredTensor", "open_checkpoint"]
