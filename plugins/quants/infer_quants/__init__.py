"""The weight formats of ggml, Bonsai and safetensors, and the mixes of them that llama.cpp names."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer import hookimpl

if TYPE_CHECKING:
    from infer.formats import Format, FormatMix

INFER_API = 2


@hookimpl
def infer_formats() -> list[Format]:
    from infer_quants.codebooks import IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS
    from infer_quants.floats import BF16, F16, F32
    from infer_quants.kquants import Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_K
    from infer_quants.lowbit import PQ2_0, PTQ1_0, Q1_0, Q2_0, Q2_0_G128, TQ1_0, TQ2_0
    from infer_quants.nonlinear import IQ4_NL, IQ4_XS, MXFP4, MXFP4_OLLAMA
    from infer_quants.simple import Q4_0, Q4_1, Q5_0, Q5_1, Q8_0

    return [
        *(F32(), F16(), BF16()),
        *(Q4_0(), Q4_1(), Q5_0(), Q5_1(), Q8_0()),
        *(Q2_K(), Q3_K(), Q4_K(), Q5_K(), Q6_K(), Q8_K()),
        *(IQ1_S(), IQ1_M(), IQ2_XXS(), IQ2_XS(), IQ2_S(), IQ3_XXS(), IQ3_S()),
        *(IQ4_NL(), IQ4_XS(), MXFP4(), MXFP4_OLLAMA()),
        *(Q1_0(), Q2_0(), Q2_0_G128(), PQ2_0(), PTQ1_0(), TQ1_0(), TQ2_0()),
    ]


@hookimpl
def infer_format_mixes() -> list[FormatMix]:
    from infer_quants.mixes import MIXES

    return list(MIXES)
