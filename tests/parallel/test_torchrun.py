"""Jobs that `torchrun` starts on CPU processes."""

import os
import subprocess
import sys

import pytest

from tests.parallel.models import build_fp8_model
from tests.utils.environment import ROOT

pytestmark = pytest.mark.slow


def run_torchrun(process_count, *arguments):
    options = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={process_count}"
    command = sys.executable, "-m", "torch.distributed.run", *options, *map(str, arguments)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=360)
    assert result.returncode == 0, "\n".join(x for x in result.stderr.splitlines() if "[rank0]" in x) or result.stderr
    return result.stdout


def test_trainer_logs_match_stock_model(tmp_path):
    for model_type in "llama", "mixtral":
        build_fp8_model(model_type).save_pretrained(tmp_path / model_type)
    assert "grad_norm" in run_torchrun(2, "-m", "tests.parallel.train_with_trainer", tmp_path)


def test_example_trains_in_fp8_and_saves_a_checkpoint(tmp_path):
    options = "--steps=2", "--length=9", "--context-size=2", "--moe", "--fp8", f"--checkpoint={tmp_path}"
    assert "step   1" in run_torchrun(2, "examples/train_distributed.py", *options)
    assert (tmp_path / ".metadata").exists()
