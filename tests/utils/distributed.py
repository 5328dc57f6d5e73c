"""Run a function on several processes over gloo. The processes see no GPU, unless they are to share one.

    def check_one_rank(argument):         # at the top level of a test module
        ...                               # the default group is initialized; assert, or return a value
    results = run_on_ranks(3, check_one_rank, argument)

The processes are forked from one server that has already imported torch and transformers, so they start quickly.
"""

import datetime
import multiprocessing.forkserver
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

_PRELOADED_MODULES = [
    "backburn", "pytest", "torch._dynamo", "torch._inductor.config", "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel", "torch.distributed.checkpoint.state_dict",
    "transformers.models.llama.modeling_llama", "backburn.interop.transformers.convert", "backburn.fusion.convert",
]  # fmt: skip
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
_TIMEOUT_SECONDS = 400


def _run_rank(rank, world_size, output_directory, function, arguments):
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills new tensors with NaN
    timeout = datetime.timedelta(seconds=_TIMEOUT_SECONDS)
    dist.init_process_group("gloo", f"file://{output_directory}/store", timeout, world_size, rank)
    torch.save(function(*arguments), output_directory / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def run_checks(*checks):
    """Run several checks in one process group, since starting a group takes longer than most of them."""
    for check in checks:
        torch.manual_seed(0)
        check()


def run_on_ranks(world_size, function, *arguments, shares_gpu=False):
    """Return the result of `function(*arguments)` on each rank. Raise if any rank raises or times out.

    All ranks start with the same random seed.
    """
    if not shares_gpu:
        multiprocessing.set_forkserver_preload(_PRELOADED_MODULES)
        with mock.patch.dict(os.environ, _ENVIRONMENT):
            multiprocessing.forkserver.ensure_running()
    with tempfile.TemporaryDirectory() as directory_name, mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        output_directory = Path(directory_name)
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        process_context = torch.multiprocessing.start_processes(
            _run_rank,
            (world_size, output_directory, function, arguments),
            nprocs=world_size,
            join=False,
            daemon=True,
            start_method="spawn" if shares_gpu else "forkserver",
        )
        while not process_context.join(timeout=1):
            if time.monotonic() > deadline:
                for process in process_context.processes:
                    process.kill()
                raise TimeoutError(f"{function.__name__} did not finish on {world_size} ranks in {_TIMEOUT_SECONDS} s")
        return [torch.load(output_directory / f"{rank}.pt", weights_only=False) for rank in range(world_size)]
