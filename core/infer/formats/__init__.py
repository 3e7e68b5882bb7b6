"""Weight formats. Each is described once, in arithmetic that NumPy can evaluate and a kernel can inline."""

from infer.formats.base import Block, Format, KnownAnswer
from infer.formats.block_format import BlockFormat, Traits
from infer.formats.codebook_format import CodebookFormat
from infer.formats.mix import FormatMix, MatrixSite, MixRule

__all__ = ["Block", "BlockFormat", "CodebookFormat", "Format", "KnownAnswer", "Traits"]
__all__ += ["FormatMix", "MatrixSite", "MixRule"]  # For choosing each matrix's format.
