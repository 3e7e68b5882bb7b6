"""Element types that files have and no weight format reads, such as the I64 of a table of positions.

A file with one still opens. Its tensor may play no part, and if the architecture is unknown, that is the fault to name.
"""

from __future__ import annotations

from typing import ClassVar

from infer.errors import InferError
from infer.formats import Block, Format
from infer.lang import Float, Int

_SIZES = {
    1: ("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"),
    2: ("U16", "I16"),
    4: ("U32", "I32"),
    8: ("U64", "I64", "F64", "C64"),
}


class Opaque(Format):
    """An element type of which only the size is known."""

    weights: ClassVar[int] = 1

    def value(self, block: Block, i: Int) -> Float:
        raise InferError(f"no installed plugin reads tensors in {self.name}. Use another file of the model.")


OPAQUE_TYPES: dict[str, Format] = {
    name: type(name, (Opaque,), {"nbytes": size})() for size, names in _SIZES.items() for name in names
}
"""By the name that safetensors and ggml give the type."""
