"""Load the user's attention inputs from a `torch.save` or safetensors file, without executing code from the file."""

import os
import pickle
import struct
from pathlib import Path

import torch
from torch import Tensor

_LONG_NAMES = {"q": "query", "k": "key", "v": "value"}
_ZIP_HEADER = b"PK\x03\x04"
_PICKLE_HEADER = pickle.PROTO
_LOAD_ERRORS = pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError, ValueError, struct.error
_MAX_REPORTED_KEY_COUNT = 8


def load_tensors(path: Path) -> tuple[dict[str, Tensor], list[object]]:
    """Return the tensors `q`, `k`, `v` and optionally `mask` on the CPU, and the file's unused keys."""
    if not path.is_file() or not os.access(path, os.R_OK):
        raise ValueError(f"{path} must be a file that exists and is readable")
    contents = _read_safetensors(path) if path.suffix == ".safetensors" else _read_torch_file(path)
    if isinstance(contents, (tuple, list)) and len(contents) == 3:
        contents = dict(zip("qkv", contents, strict=True))
    if not isinstance(contents, dict) or any(contents.keys().isdisjoint(names) for names in _LONG_NAMES.items()):
        found = list(contents)[:_MAX_REPORTED_KEY_COUNT] if isinstance(contents, dict) else _format_value(contents)
        raise ValueError(f"{path} must contain a dict with the keys q, k, v or query, key, value, got {found}")

    tensors = {}
    for name, long_name in _LONG_NAMES.items():
        if name in contents and long_name in contents:
            raise ValueError(f"{path} contains both {name} and {long_name}: remove one of them")
        file_key = name if name in contents else long_name
        x = contents.pop(file_key)
        if not isinstance(x, Tensor) or x.dim() != 4 or not x.is_floating_point():
            raise ValueError(f"{file_key} must be a 4-D floating-point tensor, got {_format_value(x)}")
        tensors[name] = x.detach()
    if (mask := contents.pop("mask", None)) is not None:
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            raise ValueError(
                f"mask must be a bool tensor, True where a key is attended to, got {_format_value(mask)}: "
                "save mask != 0 for a mask of ones and zeros, or mask == 0 for an additive mask"
            )
        tensors["mask"] = mask
    return tensors, list(contents)


def _format_value(value: object) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def _read_torch_file(path: Path) -> object:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except _LOAD_ERRORS as error:
        with path.open("rb") as file:
            header = file.read(len(_ZIP_HEADER))
        if not any(expected.startswith(header[: len(expected)]) for expected in (_ZIP_HEADER, _PICKLE_HEADER)):
            raise ValueError(f"{path} must come from torch.save, or have the suffix .safetensors") from None
        # The legacy format is a bare pickle, whose truncation can also raise `UnpicklingError`.
        cause = "is truncated or corrupt: save or copy it again"
        if isinstance(error, pickle.UnpicklingError):
            restriction = "must come from torch.save and contain only tensors, numbers and strings"
            cause = restriction if header == _ZIP_HEADER else f"{restriction}, or it {cause}"
        raise ValueError(f"{path} {cause}") from None


def _read_safetensors(path: Path) -> object:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ImportError:
        raise ValueError(f"reading {path} requires safetensors: pip install safetensors") from None
    try:
        return load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or corrupt, or is not a safetensors file: {error}") from None
