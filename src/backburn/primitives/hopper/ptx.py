"""PTX instructions that Gluon does not expose, and optimization barriers that limit register pressure."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def emit_volatile_asm(asm: gl.constexpr, constraints: gl.constexpr, operands: gl.tuple) -> gl.tensor:
    """Emit PTX with an int32 result, which the compiler must not move, merge or delete."""
    return gl.inline_asm_elementwise(asm, constraints, operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def _emit_pure_asm(asm: gl.constexpr, constraints: gl.constexpr, operands: gl.tuple) -> gl.tensor:
    return gl.inline_asm_elementwise(asm, constraints, operands, gl.int32, is_pure=True, pack=1)


@gluon.jit
def prevent_hoisting(x: gl.tensor) -> gl.tensor:
    """Return the int32 `x`, and keep the code that depends on it inside the current loop and branch.

    The compiler also cannot convert that branch to a select.
    """
    return emit_volatile_asm("mov.b32 $0, $1;", "=r,r", (x,))


@gluon.jit
def make_opaque(x: gl.tensor) -> gl.tensor:
    """Return the int32 `x` as a value that the compiler cannot analyze.

    This prevents strength reduction, which would keep a register for each induction variable that is derived from `x`.
    """
    return _emit_pure_asm("mov.b32 $0, $1;", "=r,r", (x,))


@gluon.jit
def make_opaque_zero(loop_variable: gl.tensor) -> gl.tensor:
    """Return 0 as a value that appears to change with the non-negative int32 `loop_variable`.

    Indexing a loop-invariant buffer with it keeps the compiler from holding dozens of WGMMA operand addresses in
    registers.
    """
    return make_opaque(loop_variable) >> 31


@gluon.jit
def vote_any(predicates: gl.tensor) -> gl.tensor:
    """Return whether any thread of this warp has a true predicate, as a scalar to branch on.

    Each thread must hold two elements of `predicates`. A reduction would span the warpgroup and use shared memory.
    Gluon has no other conversion from a tensor to a scalar, so the result passes through a PTX register whose scope
    covers both asm statements.
    """
    asm: gl.constexpr = (
        "{ .reg .pred vote; setp.ne.b32 vote, $2, 0; setp.ne.or.b32 vote, $3, 0, vote;"
        "vote.sync.any.pred vote, vote, -1;"
    )
    gl.inline_asm_elementwise(asm, "=r,=r,r,r", [predicates.to(gl.int32)], gl.int32, is_pure=False, pack=2)
    return emit_volatile_asm("selp.b32 $0, 1, 0, vote; }", "=r", ()) != 0


@gluon.jit
def shuffle_xor(x: gl.tensor, lane_mask: gl.tensor) -> gl.tensor:
    """Return `x` from the lane whose index is this lane's index XOR `lane_mask`."""
    return emit_volatile_asm("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=r,r,r", (x, lane_mask))


@gluon.jit
def transpose_8x8(x: gl.tensor) -> gl.tensor:
    """Transpose the 8 x 8 matrix of 16-bit elements that a warp holds in `x`, with four lanes for each row."""
    return emit_volatile_asm("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "=r,r", (x,))


@gluon.jit
def rotate_left(x: gl.tensor, bit_count: gl.tensor) -> gl.tensor:
    return _emit_pure_asm("shf.l.wrap.b32 $0, $1, $1, $2;", "=r,r,r", (x, bit_count))


@gluon.jit
def replicate_sign_bits(x: gl.tensor, selectors: gl.tensor) -> gl.tensor:
    """Fill byte `i` of the result with the sign bit of the byte of `x` that nibble `i` of `selectors` indexes."""
    return _emit_pure_asm("prmt.b32 $0, $1, 0, $2;", "=r,r,r", (x, selectors | 0x8888))


@gluon.jit
def pack_pair(low: gl.tensor, high: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round two float32 values to the 16-bit `dtype`, and pack them into an int32."""
    asm: gl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if dtype == gl.float16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    return _emit_pure_asm(asm, "=r,f,f", (low, high))


@gluon.jit
def split_pair(pair: gl.tensor) -> gl.tuple:
    """Return the low and high halves of an int32 as int16 values."""
    asm: gl.constexpr = "mov.b32 {$0, $1}, $2;"
    return gl.inline_asm_elementwise(asm, "=h,=h,r", [pair], (gl.int16, gl.int16), is_pure=True, pack=1)


@gluon.constexpr_function
def _get_unpack_asm(dtype: gl.dtype) -> str:
    if dtype == gl.float16:
        return "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    return "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;"


@gluon.jit
def convert_to_float32(tile: gl.tensor) -> gl.tensor:
    """Convert a 16-bit tile with one instruction for each element. `tile.to` takes nearly two for bfloat16."""
    return gl.inline_asm_elementwise(_get_unpack_asm(tile.dtype), "=&f,=&f,r", [tile], gl.float32, is_pure=True, pack=2)


@gluon.jit
def unpack_pair(pair: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    """Convert the two `dtype` values in an int32 to float32.

    This does not use `split_pair`, after which each 16-bit half would occupy its own register.
    """
    asm: gl.constexpr = _get_unpack_asm(dtype)
    return gl.inline_asm_elementwise(asm, "=&f,=&f,r", [pair], (gl.float32, gl.float32), is_pure=True, pack=1)
