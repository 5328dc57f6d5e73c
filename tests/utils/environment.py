"""The device, dtype and backends that this machine offers, and helpers to select and spawn tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from backburn.runtime.backends import get_device_unsupported_reason

ROOT = Path(__file__).parents[2]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF_DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # the interpreter cannot multiply bfloat16


def get_skip_reason(backend):
    """Return why this machine cannot run `backend`, or None if it can."""
    return get_device_unsupported_reason(backend, torch.empty(0, device=DEVICE).device)


def is_supported(backend, dtype, *head_dims, has_bias=False):
    """Return whether `backend` supports attention with these arguments on this machine."""
    if backend == "hopper":
        max_head_dim = 128 if has_bias else 256
        return dtype != torch.float32 and all(head_dim % 8 == 0 and head_dim <= max_head_dim for head_dim in head_dims)
    return backend == "reference" or DEVICE == "cuda" or dtype != torch.bfloat16


def mark_slow(*values):
    """Return a `parametrize` case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def run_python(*arguments, **environment_overrides):
    """Return the output of a new Python process. By default it compiles kernels instead of interpreting them."""
    environment = os.environ | {"TRITON_INTERPRET": "0"} | environment_overrides
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
    return process.stdout
