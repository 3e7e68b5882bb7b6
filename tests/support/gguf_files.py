"""Writes the GGUF files that tests read."""

from infer.checkpoints.gguf_writer import write_to
from infer.user_files import replacing


def write_gguf(path, metadata, tensors):
    with replacing(path) as file:
        write_to(file, metadata, list(tensors), advance=lambda count: None)
