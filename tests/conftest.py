import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when the kernels are imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

import backburn as bb
from tests.utils import replay_checks
from tests.utils.environment import DEVICE, get_skip_reason

# Shrinking a failure would compile one kernel after another.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The code generation tests take longest, so they start first and the workers finish together.
    items.sort(key=lambda item: item.path.parent.name != "codegen")
    gpu_bytes = torch.cuda.get_device_properties(0).total_memory if DEVICE == "cuda" else 0
    for item in items:
        if item.get_closest_marker("large"):
            item.add_marker(pytest.mark.xdist_group("large"))  # runs them one at a time
            item.add_marker(pytest.mark.skipif(gpu_bytes < 40e9, reason="needs a GPU with 40 GB"))
        elif item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skipif(not gpu_bytes, reason="needs a GPU"))


@pytest.fixture(autouse=True, scope="session")
def frozen_imports():
    """Exclude the imported modules from garbage collections, each of which would traverse them."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True, scope="session")
def patched_interpreter():
    if DEVICE == "cpu" and not get_skip_reason("portable"):
        from tests.utils import interpreter_memoization, interpreter_patches

        interpreter_memoization.memoize_builtins()
        interpreter_patches.patch_call_overhead()
        interpreter_patches.patch_fp8_rounding()


@pytest.fixture(autouse=True)
def deterministic_mode():
    """PyTorch's deterministic mode fills every new tensor with NaN, which exposes unwritten outputs."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.cuda.empty_cache()  # the other workers share the GPU


@pytest.fixture(autouse=True)
def verified_replay(request, monkeypatch):
    """On a GPU, trace every call the first time, and compare its replay with the eager result bit for bit."""
    replay_checks.isolate_replay_cache(monkeypatch)
    if DEVICE == "cuda" and not request.node.get_closest_marker("manual_replay"):
        replay_checks.verify_every_replay(monkeypatch, not request.node.get_closest_marker("measures_memory"))


def force_backend(name):
    if reason := get_skip_reason(name):
        pytest.skip(reason)
    with bb.backend(name):
        yield name


@pytest.fixture(params=["hopper", "portable", "reference"])
def backend(request):
    """Force each attention backend that this machine supports."""
    yield from force_backend(request.param)


@pytest.fixture(params=["hopper", "portable"])
def kernel_backend(request):
    yield from force_backend(request.param)


@pytest.fixture(params=["portable", "reference"])
def layer_backend(request):
    """Force each backend of the row-wise operators, which have one set of kernels for every GPU."""
    yield from force_backend(request.param)


@pytest.fixture
def hopper_backend():
    yield from force_backend("hopper")
