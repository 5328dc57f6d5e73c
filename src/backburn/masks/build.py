"""Build a mask's bitmask and block metadata, with Triton kernels or in PyTorch.

The kernels compute exact block metadata. The reference backend never reads the metadata, so its implementation of
`backburn::plan_mask` returns conservative metadata without evaluating the rules. See `block_layout.py` for the format.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.masks.block_layout import BLOCK_PARTIAL, BLOCK_SEGMENTED, BlockMask, get_block_count, get_metadata_size
from backburn.masks.rules import (
    MAX_POSITION,
    QUERIES_PER_WORD,
    Rules,
    get_batch_head_shape,
    get_rule_tensors,
    make_masked_intervals,
)
from backburn.runtime.backends import BackendName, get_device_unsupported_reason, should_use_triton
from backburn.runtime.library import define_op
from backburn.runtime.tensor_utils import cdiv, remove_broadcast_dims

_ALL_BLOCK_FLAGS = BLOCK_PARTIAL | BLOCK_SEGMENTED


def _should_use_kernels(forced_backend: BackendName | None, device: torch.device) -> bool:
    # A mask may be built or unpickled on the CPU and moved later, so a forced GPU backend must not reject `device`.
    if get_device_unsupported_reason("portable", device) is not None:
        return False
    return should_use_triton(forced_backend, device, torch.int32)


def can_reuse_block_mask(
    build_backend: BackendName | None, forced_backend: BackendName | None, device: torch.device
) -> bool:
    """Return whether a call under `forced_backend` should use metadata that was built under `build_backend`.

    The kernels should not get the reference's conservative metadata, with which they would skip no block.
    """
    if forced_backend == build_backend or forced_backend == "reference":
        return True
    if build_backend is not None:
        return build_backend != "reference"
    # Dynamo cannot trace the device query.
    return device.type == "cuda" if torch.compiler.is_compiling() else _should_use_kernels(None, device)


def pack_bits(visible: Tensor, forced_backend: BackendName | None) -> Tensor:
    """Convert a bool `[B, H, Sq, Sk]` to a `Rules.bitmask`."""
    # The compiler fuses the PyTorch implementation into one kernel.
    is_eager_on_gpu = not torch.compiler.is_compiling() and visible.is_cuda
    if is_eager_on_gpu and visible.numel() and _should_use_kernels(forced_backend, visible.device):
        from backburn.masks.kernels.build import launch_pack_bits

        return launch_pack_bits(visible)
    batch_size, num_heads, seqlen_q, seqlen_k = visible.shape
    word_count = cdiv(seqlen_q, QUERIES_PER_WORD)
    bits = F.pad(visible.to(torch.uint8), (0, 0, 0, QUERIES_PER_WORD * word_count - seqlen_q))
    bits = bits.reshape(batch_size, num_heads, word_count, QUERIES_PER_WORD, seqlen_k)
    bit_values = 1 << torch.arange(QUERIES_PER_WORD, dtype=torch.int32, device=visible.device)
    return (bits * bit_values[:, None]).sum(3, dtype=torch.int32).contiguous()


def make_dense_rules(visible: Tensor, forced_backend: BackendName | None) -> Rules:
    """Return the rules for a bool `[B, H, Sq, Sk]`. They store its broadcast and expanded dimensions with size 1."""
    if not torch.compiler.is_exporting():  # an exported program does not check the strides of its inputs
        visible = remove_broadcast_dims(visible)
    if visible.shape[2] == 1:
        return Rules(masked_intervals=make_masked_intervals(0, torch.where(visible[:, :, 0], 0, MAX_POSITION)))
    return Rules(bitmask=pack_bits(visible, forced_backend))


class _PlanMaskArgs(NamedTuple):
    """The arguments of `torch.ops.backburn.plan_mask`, which returns `BlockMask.block_metadata`."""

    rules: Rules
    seqlen_q: int | None
    seqlen_k: int
    backend: BackendName | None


def _allocate_block_metadata(args: _PlanMaskArgs) -> Tensor:
    batch_size, num_heads = get_batch_head_shape(args.rules)
    size = get_metadata_size(args.seqlen_q, args.seqlen_k)
    return get_rule_tensors(args.rules)[0].new_empty(batch_size, num_heads, size, dtype=torch.int16)


def _make_conservative_lists(list_count: int, block_count: int, device: torch.device) -> Tensor:
    """Return block index lists in which every block is non-empty and has every flag. They are valid for any mask."""
    block_indices = torch.arange(block_count + 1, device=device)
    prefix_counts = 2 * block_indices + (block_indices < block_count)
    flagged_indices = 4 * block_indices + _ALL_BLOCK_FLAGS
    return torch.stack([prefix_counts, flagged_indices], 1).short().flatten().repeat(list_count)


def _compute_block_metadata(args: _PlanMaskArgs) -> Tensor:
    block_metadata = _allocate_block_metadata(args)
    device = block_metadata.device
    has_scores = block_metadata.numel() != 0 and args.seqlen_q != 0 and args.seqlen_k != 0
    if has_scores and _should_use_kernels(args.backend, device):
        from backburn.masks.kernels.build import fill_block_metadata

        rules = Rules._make(None if tensor is None else tensor.contiguous() for tensor in args.rules)
        fill_block_metadata(BlockMask(rules, block_metadata, args.seqlen_q, args.seqlen_k))
        return block_metadata
    row_count = get_block_count(args.seqlen_q)
    column_count = get_block_count(args.seqlen_k)
    row_lists = _make_conservative_lists(row_count, column_count, device)
    column_lists = _make_conservative_lists(column_count, row_count, device)
    return block_metadata.copy_(torch.cat([row_lists, column_lists]))


_plan_mask_op = define_op("plan_mask", _PlanMaskArgs, Tensor, _compute_block_metadata, _allocate_block_metadata)


def build_block_mask(
    rules: Rules, seqlen_q: int | None, seqlen_k: int, forced_backend: BackendName | None, conservative: bool = False
) -> BlockMask:
    """Compute the block metadata of `rules` for sequence lengths up to `seqlen_q` and `seqlen_k`.

    Pass `conservative` if those lengths are loose upper bounds, such as the total token count of a varlen batch. All
    batch elements then share the metadata of the widest windows, in which every non-empty block is partial.
    """
    batch_size, num_heads = get_batch_head_shape(rules)
    if not conservative or batch_size <= 1:
        block_metadata = _plan_mask_op(_PlanMaskArgs(rules, seqlen_q, seqlen_k, forced_backend))
        return BlockMask(rules, block_metadata, seqlen_q, seqlen_k)
    if rules.windows is None:
        widest_windows = get_rule_tensors(rules)[0].new_full((1, 1, 1, 1, 4), MAX_POSITION, dtype=torch.int32)
    else:
        widest_windows = rules.windows.amax(0, keepdim=True)
    window_metadata = _plan_mask_op(_PlanMaskArgs(Rules(windows=widest_windows), seqlen_q, seqlen_k, forced_backend))
    prefix_counts, flagged_indices = window_metadata.unflatten(2, (-1, 2)).unbind(3)
    block_metadata = torch.stack([prefix_counts, flagged_indices | _ALL_BLOCK_FLAGS], 3).flatten(2)
    return BlockMask(rules, block_metadata.repeat(1, num_heads, 1), seqlen_q, seqlen_k)
