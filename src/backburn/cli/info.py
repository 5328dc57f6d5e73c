"""Print the library versions, the GPUs, and the backends that each device supports."""

import argparse
import importlib.util
import platform

import torch

from backburn import __version__
from backburn.runtime.backends import BACKEND_NAMES, get_device_unsupported_reason


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run_command=_run_command)


def get_versions() -> dict[str, str | None]:
    """Return the version of each component, or None for one that is not installed."""
    triton_version = importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else None
    toolkit = {"ROCm": torch.version.hip} if torch.version.hip else {"CUDA": torch.version.cuda}
    return {
        "backburn": __version__,
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "Triton": triton_version,
        **toolkit,
    }


def get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"


def _format_device(device: torch.device) -> str:
    if device.type != "cuda":
        return get_device_name(device)
    properties = torch.cuda.get_device_properties(device)
    capability = f"{properties.major}.{properties.minor}"
    return f"{get_device_name(device)}, compute capability {capability}, {properties.total_memory / 2**30:.0f} GiB"


def _run_command(_: argparse.Namespace) -> None:
    for name, version in get_versions().items():
        print(f"{name:<12}{version or 'none'}")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not gpus:
        print(f"{'GPU':<12}none available to PyTorch")
    for device in (*gpus, torch.device("cpu")):
        print(f"\n{device!s:<12}{_format_device(device)}")
        for backend_name in BACKEND_NAMES:
            unsupported_reason = get_device_unsupported_reason(backend_name, device)
            status = f"no: {unsupported_reason}" if unsupported_reason else "yes"
            print(f"  {backend_name:<10}{status}")
