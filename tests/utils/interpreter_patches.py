"""Patches that make Triton's interpreter faster and closer to a GPU."""

import dataclasses

import torch
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_FP8_DTYPES = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


def patch_call_overhead():
    """Patch `triton.language` once for each launch. The interpreter spends much of its time doing so at every call."""
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched_packages = set()

    def patch_language_once(function):
        package = function.__module__.split(".")[0]  # Triton's own functions import the language under another name
        if package not in patched_packages:
            patched_packages.add(package)
            return patch_language(function)

    def reset_and_launch(*args, **kwargs):
        patched_packages.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang = patch_language_once
    interpreter.GridExecutor.__call__ = reset_and_launch
    # Even with assertions disabled, the interpreter would compute every overflow check and then discard it.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def patch_fp8_rounding():
    """Round and saturate conversions to FP8 as the GPU's instruction does. The interpreter misrounds them."""
    convert = InterpreterBuilder.create_fp_to_fp

    def convert_exactly(builder, source, target_type, rounding_mode):
        dtype = _FP8_DTYPES.get(target_type.scalar.name)
        if dtype is None:
            return convert(builder, source, target_type, rounding_mode)
        fp8_max = torch.finfo(dtype).max
        converted = torch.tensor(source.data).clamp(-fp8_max, fp8_max).to(dtype)
        return TensorHandle(converted.view(torch.uint8).numpy(), target_type.scalar)

    InterpreterBuilder.create_fp_to_fp = convert_exactly
