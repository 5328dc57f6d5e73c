"""The script that `make demo` runs."""

import re
import runpy

import torch

from tests.utils.environment import DEVICE, ROOT, get_skip_reason, run_python


def test_demo_reduces_loss_on_fastest_backend():
    output = run_python(ROOT / "examples/train_gpt.py", "--steps", 40 if DEVICE == "cuda" else 16)
    first_loss, *_, last_loss = map(float, re.findall(r"loss (\d\.\d+)", output))
    assert last_loss < 0.65 * first_loss
    assert ("attention backend: hopper" in output) == (get_skip_reason("hopper") is None)


def test_demo_model_calls_the_fused_operators():
    demo = runpy.run_path(ROOT / "examples/train_gpt.py")
    model = demo["GPT"](demo["DEFAULT_CONFIG"]).to(DEVICE)
    token_ids = torch.randint(demo["VOCAB_SIZE"], (2, 17), device=DEVICE)
    with demo["make_autocast"](), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss = model(token_ids[:, :-1], token_ids[:, 1:])
    assert {"Attention", "ApplyRotary", "_Block", "LinearCrossEntropy"} <= {event.name for event in profile.events()}
    loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters())  # including the weights of QK-norm
