"""Inline PTX that both Triton and Gluon kernels use, with a fallback for other targets."""

import triton
import triton.language as tl

from backburn.runtime.launch import has_ptx


@triton.jit
def replace_where_set(x: tl.tensor, words: tl.tensor, bit_mask: tl.tensor, replacement: tl.tensor) -> tl.tensor:
    """Return the float32 tensor `x` with `replacement` wherever `words & bit_mask` is nonzero.

    In this form, ptxas tests up to seven constant bits with one instruction. The inline PTX also keeps the compiler
    from moving the selection after a conversion to 16 bits, where it would have to unpack pairs of values.
    """
    if has_ptx():
        asm: tl.constexpr = (
            "{ .reg .pred p; .reg .b32 t; and.b32 t, $2, $3; setp.eq.b32 p, t, 0; selp.f32 $0, $1, $4, p; }"
        )
        return tl.inline_asm_elementwise(
            asm, "=f,f,r,r,f", [x, words, bit_mask, replacement], tl.float32, is_pure=True, pack=1
        )
    else:
        return tl.where(words & bit_mask == 0, x, replacement)
