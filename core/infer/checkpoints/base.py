"""What a checkpoint reader gives: metadata, and tensors that still lie in their files."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from infer.code_version import code_version
from infer.errors import InferError
from infer.formats import Block, Format
from infer.lang import Float, Int


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor in a mapped file. `shape` is in NumPy's order: a matrix is (rows, columns), in blocks along a row."""

    name: str
    shape: tuple[int, ...]
    format: Format
    source: mmap.mmap | bytes = field(repr=False)
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return self.format.size_of(self.shape)

    @property
    def data(self) -> NDArray[np.uint8]:
        """A flat, read-only view of the bytes. Nothing is copied."""
        return np.frombuffer(self.source, np.uint8, self.nbytes, self.offset)

    @property
    def origins(self) -> Sequence[StoredTensor]:
        """The tensors in files that this one is made from."""
        return (self,)

    @property
    def identity(self) -> str | None:
        """A text that is the same in another process only if the bytes are, or None if that cannot be told."""
        version = getattr(self.source, "version", None)
        is_as_stored = type(self) is StoredTensor  # A subclass may make its bytes from anything.
        return self._identity_in(version) if version and is_as_stored else None

    def _identity_in(self, source: str) -> str | None:
        code = code_version(type(self.format))
        return code and f"{source} {self.offset} {self.shape} {self.format.name} {code}"

    def decode(self) -> NDArray[np.float32]:
        return self.format.decode(self.data).reshape(self.shape)

    def rows(self, first: int, stop: int) -> StoredTensor:
        """The rows from `first` up to `stop`, as a tensor of their own."""
        shape = (min(stop, self.shape[0]) - first, *self.shape[1:])
        return replace(self, shape=shape, offset=self.offset + self.format.size_of((first, *self.shape[1:])))

    def evict(self, start: int = 0, stop: int | None = None) -> None:
        """Take a range of the bytes out of resident memory. They are read from the file again if they are used."""
        if isinstance(self.source, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            first = (self.offset + start) // mmap.PAGESIZE * mmap.PAGESIZE
            end = self.offset + (self.nbytes if stop is None else stop)
            if end > first:
                self.source.madvise(mmap.MADV_DONTNEED, first, end - first)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """An opened model. Its files stay mapped for as long as it, or one of its tensors, is referred to."""

    path: Path
    """The GGUF file (the first, if there are several), or the Hugging Face folder."""
    convention: Literal["gguf", "hf"]
    """Whether its keys and tensor names are GGUF's or Hugging Face's."""
    architecture: str
    """GGUF's `general.architecture`, or `model_type` of `config.json`."""
    metadata: Mapping[str, Any] = field(repr=False)
    """GGUF's key-value pairs, whose arrays are NumPy's, `Strings`, or tuples of those. Or `config.json`, with the
    `modules` of a sentence-transformers model and the `image_processor`'s settings, if the folder has them."""
    tensors: Mapping[str, StoredTensor] = field(repr=False)
    generation: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The publisher's generation settings, under the keys of `generation_config.json`."""
    number_types: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The NumPy type in which the file has each of the metadata's single numbers."""
    tower: Callable[[], Checkpoint] | None = field(default=None, repr=False)
    """If a translator has found a vision tower in the model's own file, this gives it as its `mmproj` file would."""

    def unusable(self, problem: str) -> InferError:
        """The error that refuses this checkpoint. `problem` is a clause, such as "it lacks the tensor x"."""
        return Unusable(self.path, problem)


class Unusable(InferError):
    """A checkpoint whose config or tensors cannot be run."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"cannot run {path}: {clipped(problem)}. Use another file of the model.")
        self.problem = problem


def clipped(text: str, length: int = 400) -> str:
    """Text from a file as one short, printable line. The middle is cut, since the cause may be at either end."""
    if len(text) > length:
        text = f"{text[: length // 2]}…{text[-length // 2 :]}"
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


class CheckpointReader(Protocol):
    """Opens one kind of model file or folder."""

    @property
    def name(self) -> str: ...

    def accepts(self, path: Path) -> bool:
        """Whether the path is of this kind, even if it is damaged. At most one reader may accept a path."""

    def read(self, path: Path, formats: Sequence[Format]) -> Checkpoint:
        """Check the headers and map the files, without reading any weight."""

    def describe(self, path: Path) -> Checkpoint:
        """Read only the metadata, so that a tokenizer opens even if its model's weights would not."""


class CheckpointTranslator(Protocol):
    """Reads the files of another converter, which has keys or tensor names of its own, as those of the usual one."""

    @property
    def name(self) -> str: ...

    def translate(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """The checkpoint in the usual terms, or None if it needs no change. It may have been opened without tensors."""


class Opaque(Format):
    """An element type that no weight format reads, such as I64. A file with one opens, since it may go unused."""

    weights: ClassVar[int] = 1

    def value(self, block: Block, i: Int) -> Float:
        raise InferError(f"no installed plugin reads tensors in {self.name}. Use another file of the model.")


_OPAQUE_SIZES = {
    1: ("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"),
    2: ("U16", "I16"),
    4: ("U32", "I32"),
    8: ("U64", "I64", "F64", "C64"),
}
OPAQUE_TYPES: dict[str, Format] = {
    name: type(name, (Opaque,), {"nbytes": size})() for size, names in _OPAQUE_SIZES.items() for name in names
}
