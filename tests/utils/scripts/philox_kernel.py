"""A kernel that exposes the Triton implementation of Philox to the known-answer tests."""

import triton
import triton.language as tl

from backburn.random.kernels import run_philox


@triton.jit
def load_word(pointer):
    return tl.load(pointer).to(tl.uint32)


@triton.jit
def philox_kernel(words):
    """`words` holds a counter of four words and a key of two. Replace the counter with its Philox4x32-10 output."""
    counter = load_word(words), load_word(words + 1), load_word(words + 2), load_word(words + 3)
    key = load_word(words + 4), load_word(words + 5)
    output = run_philox(counter, key, first_round=0, round_count=10)
    tl.debug_barrier()  # every thread must load the counter before any thread overwrites it
    for index in tl.static_range(4):
        tl.store(words + index, output[index].to(tl.int64))
