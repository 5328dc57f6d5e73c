"""Validate that all ranks make the same call, since mismatched transfers would deadlock or corrupt data."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator

import torch
import torch.distributed as dist

# None is the default group. The alias is lazy, because a build of PyTorch without distributed has no `ProcessGroup`.
type Group = dist.ProcessGroup | None
# Maps the name of each argument to a summary of its value. The ranks compare the `repr` of the summaries.
type CallSummary = dict[str, object]

_get_side_stream = functools.cache(torch.cuda.Stream)


def validate_group(function_name: str, group: object) -> None:
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"group must include the process that calls {function_name}")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup, such as `mesh.get_group()`, got {type(group).__name__}")


@contextlib.contextmanager
def validate_across_ranks(function_name: str, group: Group) -> Iterator[CallSummary]:
    """Return a context whose block validates the local arguments and adds their summaries to the yielded dict.

    Every rank raises if the block raises on any rank, or if the summaries differ between ranks.
    """
    validate_group(function_name, group)
    summary: CallSummary = {"function": function_name}
    try:
        yield summary
    except Exception as error:
        _gather_if_different({"error": str(error)}, group)
        raise
    if summaries := _gather_if_different(summary, group):
        raise ValueError(_format_mismatch(function_name, summaries))


def _gather_if_different(summary: CallSummary, group: Group) -> list[CallSummary]:
    """Return the summary of each rank, or an empty list if all are equal.

    Equal summaries cost one all-gather of an 8-byte checksum per rank.
    """
    uses_nccl = "cuda:nccl" in dist.get_backend_config(group)
    world_size = dist.get_world_size(group)
    if uses_nccl and torch.cuda.is_current_stream_capturing():
        return []  # a CUDA graph capture cannot synchronize, and it repeats a call that the warm-up validated
    checksum = int.from_bytes(hashlib.blake2b(repr(summary).encode(), digest_size=8).digest(), signed=True)
    # On a side stream, `tolist` waits for the group's earlier transfers, but not for the kernels queued after them.
    with torch.cuda.stream(_get_side_stream(torch.cuda.current_device())) if uses_nccl else contextlib.nullcontext():
        local_checksum = torch.full((1,), checksum, device="cuda" if uses_nccl else "cpu")
        all_checksums = local_checksum.new_empty(world_size)
        dist.all_gather_into_tensor(all_checksums, local_checksum, group)
        if set(all_checksums.tolist()) == {checksum}:
            return []
    summaries: list[CallSummary] = [{} for _ in range(world_size)]
    dist.all_gather_object(summaries, summary, group)
    return summaries


def _format_mismatch(function_name: str, summaries: list[CallSummary]) -> str:
    for rank, summary in enumerate(summaries):
        if "error" in summary:
            return f"{function_name} raised an error on rank {rank}: {summary['error']}"
    mismatches = (
        f"{name}: rank 0 has {first_value}, and rank {rank} has {summary[name]}"
        for name, first_value in summaries[0].items()
        for rank, summary in enumerate(summaries)
        if repr(summary[name]) != repr(first_value)
    )
    return f"the ranks disagree on {function_name}'s {next(mismatches)}"
