"""The mixes that llama.cpp names. Each gives a matrix as many bits as `llama-quantize` does, so files are as large."""

from __future__ import annotations

from dataclasses import replace

from infer.formats import FormatMix, MatrixSite, MixRule

_FALLBACKS = {
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS", "Q2_K", "Q3_K"), "IQ4_NL"),
    **{"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"},
}
"""Formats with blocks of 32. Where llama.cpp takes Q4_0, IQ4_NL is as small and loses less."""


def _in_first_eighth(site: MatrixSite) -> bool:
    return site.layer < site.layers // 8


def _is_in_middle(site: MatrixSite) -> bool:
    return site.layers // 8 <= site.layer < site.layers * 7 // 8


def _is_favoured(site: MatrixSite) -> bool:
    """The first and the last eighth of the layers are, and every third one between them."""
    return not _is_in_middle(site) or (site.layer - site.layers // 8) % 3 == 2


def _shares_values(site: MatrixSite) -> bool:
    """Values that several query heads share are cheap to widen."""
    return site.gqa >= 4


def _has_eight_experts(site: MatrixSite) -> bool:
    return site.experts == 8


_HEAD = MixRule("Q6_K", ["head"])
_WIDE_TABLES = MixRule("Q8_0", ["head", "embedding"])
# Attention is a small part of a model with eight large experts, and values are of a dense one with 80 layers.
_MIXTRAL_KV = MixRule("Q8_0", ["key", "value"], _has_eight_experts)
_MIXTRAL_OUTPUT = MixRule("Q5_K", ["attention_output"], _has_eight_experts)
_DEEP_VALUES = MixRule("Q5_K", ["value"], lambda site: site.layers == 80 and site.gqa > 1 and not site.experts)

_SHARED_VALUES_4 = MixRule("Q4_K", ["value"], _shares_values)
_FAVOURED_6 = MixRule("Q6_K", ["value", "down"], _is_favoured)
_NONLINEAR = (
    MixRule("Q5_K", ["value"], _shares_values),
    MixRule("Q5_K", ["down"], lambda site: _in_first_eighth(site) and not site.has_imatrix),
    _MIXTRAL_OUTPUT,
)


def _mix(name: str, base: str, file_type: int, *rules: MixRule) -> FormatMix:
    return FormatMix(name, base, (_HEAD, _MIXTRAL_KV, *rules), file_type, _FALLBACKS)


def _with_small_head(name: str, base: str, file_type: int, *rules: MixRule) -> FormatMix:
    """The narrowest mixes give the head five bits, unless its rows do not fit."""
    return FormatMix(name, base, (MixRule("Q5_K", ["head"]), *rules), file_type, _FALLBACKS | {"Q5_K": "Q8_0"})


def _two_bits(name: str, base: str, file_type: int, wider: str, *rules: MixRule) -> FormatMix:
    return _with_small_head(
        *(name, base, file_type),
        MixRule(wider, ["embedding", "value"]),
        MixRule(wider, ["down"], _in_first_eighth),
        MixRule("Q4_K", ["value"], lambda site: _shares_values(site) or site.experts >= 4),
        MixRule("Q4_K", ["key"], _has_eight_experts),
        *(_MIXTRAL_OUTPUT, *rules),
    )


def _with_early_offsets(name: str, file_type: int, wider: str) -> FormatMix:
    """A simple format. With an importance matrix, the first `down` matrices get its sibling that has offsets."""
    early = MixRule(wider, ["down"], lambda site: _in_first_eighth(site) and site.has_imatrix)
    return FormatMix(name, name, (_HEAD, early), file_type)


def _with_wide_tables(name: str, mix: FormatMix) -> FormatMix:
    return replace(mix, name=name, rules=(*mix.rules, _WIDE_TABLES))


_IQ3_XXS = _with_small_head(
    *("IQ3_XXS", "IQ3_XXS", 23),
    MixRule("IQ2_S", ["query", "key"], narrows=True),
    MixRule("IQ3_S", ["embedding", "attention_output"]),
    MixRule("IQ3_S", ["value"], lambda site: not site.has_imatrix),
    MixRule("Q3_K", ["down"], lambda site: not site.has_imatrix),
    MixRule("Q4_K", ["down"], lambda site: _in_first_eighth(site) and not site.has_imatrix),
    *(_SHARED_VALUES_4, _MIXTRAL_KV, _MIXTRAL_OUTPUT, _DEEP_VALUES),
)
_IQ3_XS = _mix(
    *("IQ3_XS", "IQ3_S", 22),
    MixRule("IQ3_XXS", ["query", "key"], narrows=True),
    MixRule("IQ3_XXS", ["gate", "up"], _is_in_middle, narrows=True),
    *(_SHARED_VALUES_4, _MIXTRAL_OUTPUT, _DEEP_VALUES),
)
_IQ3_M = _mix(
    *("IQ3_M", "IQ3_S", 27),
    MixRule("Q4_K", ["value", "attention_output"]),
    MixRule("Q4_K", ["down"], lambda site: _in_first_eighth(site) or (_has_eight_experts(site) and _is_favoured(site))),
    *(_MIXTRAL_OUTPUT, _DEEP_VALUES),
)
_Q2_K = _mix(
    *("Q2_K", "Q2_K", 10),
    *(MixRule("Q3_K", ["value", "attention_output", "down"]), _SHARED_VALUES_4, _MIXTRAL_OUTPUT, _DEEP_VALUES),
)
_Q3_K_M = _mix(
    *("Q3_K_M", "Q3_K", 12),
    MixRule("Q4_K", ["value", "attention_output", "down"]),
    MixRule("Q5_K", ["value"], lambda site: site.layer < 2),
    MixRule("Q5_K", ["down"], lambda site: site.layer < site.layers // 16),
    *(_MIXTRAL_OUTPUT, _DEEP_VALUES),
)
_Q4_K_S = _mix(
    *("Q4_K_S", "Q4_K", 14),
    MixRule("Q5_K", ["value"], lambda site: site.layer < 4),
    MixRule("Q5_K", ["down"], _in_first_eighth),
    *(_MIXTRAL_OUTPUT, _DEEP_VALUES),
)
_Q4_K_M = _mix("Q4_K_M", "Q4_K", 15, _FAVOURED_6, _MIXTRAL_OUTPUT, _DEEP_VALUES)
_Q5_K_M = _mix("Q5_K_M", "Q5_K", 17, _FAVOURED_6)
_Q6_K = FormatMix("Q6_K", "Q6_K")

MIXES = (
    FormatMix(FormatMix.PLAIN, None, [_HEAD], last_resorts=("Q4_0", "Q5_0", "Q8_0", "F16", "F32")),
    _mix("Q2_K_S", "Q2_K", 21, _SHARED_VALUES_4, MixRule("Q4_K", ["down"], _in_first_eighth), _DEEP_VALUES),
    *(_Q2_K, _with_wide_tables("Q2_K_L", _Q2_K)),
    _mix("Q3_K_S", "Q3_K", 11, _MIXTRAL_OUTPUT, _DEEP_VALUES),
    *(_Q3_K_M, replace(_Q3_K_M, name="Q3_K")),
    _mix("Q3_K_L", "Q3_K", 13, MixRule("Q5_K", ["value", "attention_output", "down"])),
    *(_Q4_K_S, _Q4_K_M, _with_wide_tables("Q4_K_L", _Q4_K_M)),
    *(_mix("Q5_K_S", "Q5_K", 16), _Q5_K_M, _with_wide_tables("Q5_K_L", _Q5_K_M)),
    *(_Q6_K, replace(_Q6_K, name="Q6_K_S"), replace(_Q6_K, name="Q6_K_M"), _with_wide_tables("Q6_K_L", _Q6_K)),
    *(_mix("IQ4_NL", "IQ4_NL", 25, *_NONLINEAR), _mix("IQ4_XS", "IQ4_XS", 30, *_NONLINEAR)),
    *(_with_early_offsets("Q4_0", 2, "Q4_1"), _with_early_offsets("Q5_0", 8, "Q5_1")),
    FormatMix("Q8_0", "Q8_0"),
    _mix("MXFP4_MOE", "MXFP4", 38, MixRule("Q8_0", when=lambda site: not site.is_expert)),
    *(_two_bits("IQ2_XXS", "IQ2_XXS", 19, "Q2_K"), _two_bits("IQ2_XS", "IQ2_XS", 20, "Q2_K")),
    _two_bits("IQ2_S", "IQ2_XS", 28, "IQ3_S", MixRule("IQ3_S", ["attention_output"])),
    _two_bits("IQ2_M", "IQ2_S", 29, "IQ3_S", MixRule("IQ3_S", ["attention_output"])),
    *(_IQ3_XXS, _IQ3_XS, _mix("IQ3_S", "IQ3_S", 26, _SHARED_VALUES_4, _MIXTRAL_OUTPUT, _DEEP_VALUES), _IQ3_M),
)
