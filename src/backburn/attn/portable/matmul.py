"""The matmuls of the portable kernels. `config.precision` selects how they multiply float32 operands."""

import triton
import triton.language as tl


@triton.jit
def _split_into_bfloat16(x: tl.tensor) -> tl.tuple:
    """Return three bfloat16 tensors of decreasing magnitude whose sum is the float32 `x`."""
    high = x.to(tl.bfloat16)
    remainder = x - high.to(tl.float32)
    middle = remainder.to(tl.bfloat16)
    low = (remainder - middle.to(tl.float32)).to(tl.bfloat16)
    return high, middle, low


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def compute_matmul(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Return `a @ b + accumulator` at `config.precision`. `accumulator` may be None."""
    if config.precision == "tf32":  # tensor cores truncate TF32 operands, which would bias every sum toward zero
        a = _round_to_tf32(a)
        b = _round_to_tf32(b)
    return tl.dot(a, b, accumulator, input_precision=config.precision)


@triton.jit
def compute_qk(
    resident: tl.tensor, streamed: tl.tensor, config: tl.constexpr, is_transposed: tl.constexpr
) -> tl.tensor:
    """Return `resident @ streamed.T`, which is `q @ k.T`, or `k @ q.T` if `is_transposed`.

    Triton's own bf16x6 would round those two differently, and very large scores amplify the difference between the
    forward and the backward. So this function adds the six partial matmuls in the same order in both cases.
    """
    if config.precision == "bf16x6":
        resident_terms = _split_into_bfloat16(resident)
        streamed_terms = _split_into_bfloat16(streamed.T)
        qk = tl.zeros([resident.shape[0], streamed.shape[0]], tl.float32)
        for index_sum in tl.static_range(2, -1, -1):  # the smallest terms come first
            for q_term_index in tl.static_range(index_sum + 1):
                if is_transposed:
                    qk = tl.dot(resident_terms[index_sum - q_term_index], streamed_terms[q_term_index], qk)
                else:
                    qk = tl.dot(resident_terms[q_term_index], streamed_terms[index_sum - q_term_index], qk)
        return qk
    else:
        return compute_matmul(resident, streamed.T, accumulator=None, config=config)
