"""Device functions for Philox4x32 and the dropout masks. They give the same bits as `reference.py`."""

import triton
import triton.language as tl

from backburn.random import spec
from backburn.random.spec import DropoutThreshold
from backburn.runtime.launch import has_ptx

_MULTIPLIER_0, _MULTIPLIER_1 = map(tl.constexpr, spec.PHILOX_MULTIPLIERS)
_KEY_INCREMENT_0, _KEY_INCREMENT_1 = map(tl.constexpr, spec.PHILOX_KEY_INCREMENTS)
_BIT_PLANE_COUNT = tl.constexpr(spec.BIT_PLANE_COUNT)


@triton.jit
def _multiply_wide(x: tl.tensor, multiplier: tl.constexpr) -> tl.tuple:
    """Return the high and the low 32 bits of `x * multiplier`."""
    if has_ptx():  # without `mul.wide`, ptxas often emits one instruction for each half
        asm: tl.constexpr = "{ .reg .b64 wide; mul.wide.u32 wide, $2, $3; mov.b64 {$1, $0}, wide; }"
        return tl.inline_asm_elementwise(
            asm, "=r,=r,r,r", [x, multiplier], (tl.uint32, tl.uint32), is_pure=True, pack=1
        )
    else:
        return tl.umulhi(x, tl.cast(multiplier, tl.uint32)), tl.mul(x, multiplier, sanitize_overflow=False)


@triton.jit
def _add_wrapping(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.add(x, tl.cast(y, tl.uint32), sanitize_overflow=False)


@triton.jit
def run_philox(state: tl.tuple, key: tl.tuple, first_round: tl.constexpr, round_count: tl.constexpr) -> tl.tuple:
    """Apply `round_count` rounds of Philox4x32, from `first_round` on. `state` has four uint32 words and `key` two."""
    x0, x1, x2, x3 = state
    for round_index in tl.static_range(first_round, first_round + round_count):
        high0, low0 = _multiply_wide(x0, _MULTIPLIER_0)
        high2, low2 = _multiply_wide(x2, _MULTIPLIER_1)
        key0 = _add_wrapping(key[0], round_index * _KEY_INCREMENT_0 % 2**32)
        key1 = _add_wrapping(key[1], round_index * _KEY_INCREMENT_1 % 2**32)
        x0, x1, x2, x3 = high2 ^ x1 ^ key0, low2, high0 ^ x3 ^ key1, low0
    return x0, x1, x2, x3


@triton.jit
def load_philox_state(seed_pointer: tl.tensor) -> tl.tuple:
    """Hash the seed into two words, so that consecutive seeds are independent. Return zeros if there is no seed."""
    zero = tl.cast(0, tl.uint32)
    state = zero, zero, zero, zero
    if seed_pointer is not None:
        seed = tl.load(seed_pointer)
        state = run_philox(state, (seed.to(tl.uint32), (seed >> 32).to(tl.uint32)), first_round=0, round_count=10)
    return state[0], state[1]


@triton.jit
def generate_dropout_bits(
    philox_state: tl.tuple,
    threshold: DropoutThreshold,
    batch: tl.tensor,
    head: tl.tensor,
    word_rows: tl.tensor,
    word_columns: tl.tensor,
) -> tl.tensor:
    """Return the dropout words at `word_rows` and `word_columns`. A set bit marks a dropped score.

    The hashed seed is part of the counter and the Philox key is zero, so every round key is an immediate operand.
    """
    key = tl.cast(0, tl.uint32), tl.cast(0, tl.uint32)
    counter = (
        _add_wrapping(philox_state[0], head),
        word_columns.to(tl.uint32),
        _add_wrapping(philox_state[1], batch),
        word_rows.to(tl.uint32),
    )
    state = run_philox(counter, key, first_round=0, round_count=4)
    dropped_bits = tl.where(state[1] <= tl.cast(threshold.low_bits, tl.uint32), -1, 0)
    # This is a bit-sliced comparison of 32 random numbers with the threshold, from the least significant bit upward.
    for plane in tl.static_range(_BIT_PLANE_COUNT):
        if plane % 4 == 0:  # every two rounds yield four bit planes
            state = run_philox(state, key, first_round=4 + plane // 2, round_count=2)
        zero_bits = state[plane % 4].to(tl.int32)  # set where this bit of the random number is 0
        dropped_bits = (dropped_bits & zero_bits) | (threshold.bit_planes[plane] & (dropped_bits | zero_bits))
    return dropped_bits


@triton.jit
def is_element_kept(
    seed_pointer: tl.tensor, threshold: tl.tensor, philox_offset: tl.tensor, element_index: tl.tensor
) -> tl.tensor:
    """Return whether elementwise dropout keeps the elements at `8 * philox_offset + element_index`.

    `element_index` is from 0 to 7, and is broadcast with `philox_offset`.
    """
    seed = tl.load(seed_pointer)
    zero = tl.zeros(philox_offset.shape, tl.uint32)
    counter = philox_offset.to(tl.uint32), (philox_offset >> 32).to(tl.uint32), zero, zero + 1
    key = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    x0, x1, x2, x3 = run_philox(counter, key, first_round=0, round_count=10)
    word = tl.where(element_index < 4, tl.where(element_index < 2, x0, x1), tl.where(element_index < 6, x2, x3))
    return tl.where(element_index & 1 == 0, word & 0xFFFF, word >> 16).to(tl.int32) >= threshold
