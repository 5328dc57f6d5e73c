"""Measure one stack on one workload, and print the result as a line of JSON.

Each measurement has its own process, because Liger patches classes and because the peak memory is absolute.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import asdict
from typing import NamedTuple

from backburn.bench.case import BACKBURN
from backburn.bench.results import Measurement
from backburn.bench.steps.baseline_attention import Attention, prefer_cudnn, select_attention
from backburn.bench.steps.kernel_profile import format_profile, profile_kernels
from backburn.bench.steps.stacks import STACKS, Stack
from backburn.bench.steps.timing import make_step, measure_step
from backburn.bench.steps.verification import verify_step
from backburn.bench.steps.workloads import WORKLOADS, StepWorkload

_DEVICE = "cuda"
_MODULE_NAME = "backburn.bench.steps.worker"


class StepResult(NamedTuple):
    attention_label: str
    measurement: Measurement


def prepare_stack(workload: StepWorkload, stack: Stack, device: str) -> Attention:
    """Verify backburn's result, or select the attention of a baseline. Return the attention to build the model with."""
    if not stack.is_backburn:
        return select_attention(workload, device)
    verify_step(workload, stack, device)
    return Attention(BACKBURN, "sdpa")  # `optimize_model` replaces it


def measure_in_subprocess(workload_name: str, stack_name: str) -> StepResult:
    """Raise a `RuntimeError` with the last line of the worker's error output if the worker fails."""
    command = [sys.executable, "-m", _MODULE_NAME, workload_name, stack_name]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr.strip().rpartition("\n")[2] or f"the exit status is {process.returncode}")
    record = json.loads(process.stdout.splitlines()[-1])
    return StepResult(record.pop("attention"), Measurement(**record))


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {_MODULE_NAME}", description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS, metavar="workload", help="a case name of a `steps` suite")
    parser.add_argument("stack", choices=STACKS)
    parser.add_argument("--profile", action="store_true", help="also print the time of each kind of kernel")
    args = parser.parse_args()
    workload = WORKLOADS[args.workload]
    stack = STACKS[args.stack]

    attention = prepare_stack(workload, stack, _DEVICE)
    model = stack.build_model(workload, _DEVICE, attention.attn_implementation)
    run_step = make_step(model, workload.generate_batches(_DEVICE))
    with prefer_cudnn():
        run_step()  # compiles the kernels
        measurement = measure_step(run_step)
        if args.profile:
            print(format_profile(profile_kernels(run_step)))
    print(json.dumps({"attention": attention.label, **asdict(measurement)}))


if __name__ == "__main__":
    main()
