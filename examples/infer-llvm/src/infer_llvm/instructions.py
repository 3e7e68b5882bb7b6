"""What each op of the kernel language is in LLVM IR, by the type of its operands."""

_CONDITIONS = ("lt", "le", "gt", "ge")
_BOTH = {
    "group_x": "add i32 %x, 0",
    "group_y": "add i32 %y, 0",
    "select": "select i1 {0}, {type} {1}, {type} {2}",
    "lane": "extractelement <4 x {type}> {0}, i32 {1}",
}
# `{type}` is the type of the result. A list is several instructions, each of which has the last one's result as `{_}`.
ON_INTEGERS: dict[str, str | list[str]] = {
    **_BOTH,
    **{op: f"{op} {{type}} {{0}}, {{1}}" for op in ("add", "sub", "mul", "shl", "and", "or", "xor")},
    **{op: f"icmp s{op} i32 {{0}}, {{1}}" for op in _CONDITIONS},
    "eq": "icmp eq i32 {0}, {1}",
    "ne": "icmp ne i32 {0}, {1}",
    "neg": "sub i32 0, {0}",
    "shr": "ashr i32 {0}, {1}",
    "floordiv": "udiv i32 {0}, {1}",
    "mod": "urem i32 {0}, {1}",
    "min": "call i32 @llvm.smin.i32(i32 {0}, i32 {1})",
    "max": "call i32 @llvm.smax.i32(i32 {0}, i32 {1})",
    "to_float": "sitofp i32 {0} to float",
    "from_bits": "bitcast i32 {0} to float",
    "from_half": ["trunc i32 {0} to i16", "bitcast i16 {_} to half", "fpext half {_} to float"],
    "dot4": "call i32 @dot4(i32 {0}, i32 {1})",
}
ON_FLOATS: dict[str, str | list[str]] = {
    **_BOTH,
    **{op: f"f{op} float {{0}}, {{1}}" for op in ("add", "sub", "mul", "div")},
    **{op: f"fcmp o{op} float {{0}}, {{1}}" for op in (*_CONDITIONS, "eq")},
    **{op: f"call float @llvm.{op}.f32(float {{0}})" for op in ("exp", "sqrt", "sin", "cos", "tanh")},
    "ne": "fcmp une float {0}, {1}",
    "neg": "fneg float {0}",
    "abs": "call float @llvm.fabs.f32(float {0})",
    "min": "call float @llvm.minimum.f32(float {0}, float {1})",
    "max": "call float @llvm.maximum.f32(float {0}, float {1})",
    "fma": "call float @llvm.fma.f32(float {0}, float {1}, float {2})",
    "round": ["call float @llvm.rint.f32(float {0})", "call i32 @llvm.fptosi.sat.i32.f32(float {_})"],
    "to_bits": "bitcast float {0} to i32",
    "pack_halves": [
        "insertelement <2 x float> poison, float {0}, i32 0",
        "insertelement <2 x float> {_}, float {1}, i32 1",
        "fptrunc <2 x float> {_} to <2 x half>",
        "bitcast <2 x half> {_} to i32",
    ],
}

PRELUDE = """\
define internal i32 @dot4(i32 %a, i32 %b) {
  %a.bytes = bitcast i32 %a to <4 x i8>
  %b.bytes = bitcast i32 %b to <4 x i8>
  %a.wide = sext <4 x i8> %a.bytes to <4 x i32>
  %b.wide = sext <4 x i8> %b.bytes to <4 x i32>
  %products = mul <4 x i32> %a.wide, %b.wide
  %sum = call i32 @llvm.vector.reduce.add.v4i32(<4 x i32> %products)
  ret i32 %sum
}
"""
