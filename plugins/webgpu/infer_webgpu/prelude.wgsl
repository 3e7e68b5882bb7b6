// What WGSL's own functions do too loosely. A kernel gets those of these that it calls.

// For drivers whose unpack2x16float gives zero for a subnormal half, which is a whole number of 2^-24.
fn from_any_half(bits: u32) -> f32 {
    let subnormal = bitcast<u32>(f32(bits & 0x3ffu) * 0x1p-24f) | ((bits & 0x8000u) << 16u);
    return select(unpack2x16float(bits).x, bitcast<f32>(subnormal), (bits & 0x7c00u) == 0u);
}

// To the nearest half, ties to even. pack2x16float may round either way, and some GPUs round towards zero.
fn to_half(x: f32) -> u32 {
    let size = bitcast<u32>(x) & 0x7fffffffu;
    let normal = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7e00u);
    let subnormal = u32(round(min(abs(x), 1f) * 0x1p24f));
    return select(normal, subnormal, size < 0x38800000u) | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

// sin(x + quarters * pi / 2), by Taylor's series around the nearest quarter turn. WGSL's may be out by 2^-11.
fn sine(x: f32, quarters: i32) -> f32 {
    let turns = round(x * 0.63661977f);
    // The first product is exact. The `min` changes no value: it keeps the compiler from merging the two.
    let r = min(x - turns * 1.5703125f, 1e30f) - turns * 4.8382679e-4f;
    let s = r * r;
    let odd = r + r * s * (-1f / 6f + s * (1f / 120f + s * (-1f / 5040f + s * (1f / 362880f))));
    let even = 1f + s * (-0.5f + s * (1f / 24f + s * (-1f / 720f + s * (1f / 40320f))));
    let quadrant = i32(turns) + quarters;
    let value = select(odd, even, (quadrant & 1i) != 0i);
    return select(value, -value, (quadrant & 2i) != 0i);
}
