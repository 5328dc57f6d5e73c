"""Report the precision of attention on this machine, for random inputs of any size or for your own tensors."""

import argparse
import functools
import sys
from pathlib import Path

import torch
from torch import Tensor

from backburn.cli import check_output
from backburn.precision.case import CheckCase
from backburn.precision.checks import get_unsupported_reasons, run_checks
from backburn.precision.patterns import PATTERN_SAMPLERS, make_dense_pattern, sample_pattern
from backburn.precision.tensor_file import load_tensors
from backburn.runtime.backends import BACKEND_NAMES

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
# These flags have no argparse default, so that the command can reject them when it reads a file.
_SIZE_FLAG_HELP = {
    "batch": "batch size (default: 2)",
    "length": "query sequence length (default: 1024)",
    "keys": "key sequence length (default: --length)",
    "heads": "number of query heads (default: 4)",
    "key_heads": "number of KV heads (default: --heads)",
    "head_size": "head dimension of Q and K (default: 64)",
    "value_size": "head dimension of V (default: --head-size)",
}


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", type=Path, help="a torch.save or .safetensors file with q, k, v and optionally mask"
    )
    parser.add_argument("--heads-first", action="store_true", help="the file's tensors have the layout [B, H, S, D]")
    size_group = parser.add_argument_group("sizes of the random inputs, if there is no file")
    for name, help_text in _SIZE_FLAG_HELP.items():
        size_group.add_argument(_format_flag(name), type=_parse_positive_int, metavar="N", help=help_text)
    parser.add_argument("--dtype", choices=_DTYPES, help="input dtype (default: the file's dtype, otherwise bfloat16)")
    parser.add_argument("--causal", action="store_true", help="apply a causal mask")
    parser.add_argument(
        "--window", type=int, nargs=2, metavar=("LEFT", "RIGHT"), help="apply a sliding window; -1 means unbounded"
    )
    parser.add_argument("--mask", choices=PATTERN_SAMPLERS, help="apply a random mask of this type")
    parser.add_argument("--scale", type=float, help="softmax scale (default: head_dim ** -0.5)")
    parser.add_argument("--dropout", type=float, default=0.1, metavar="P", help="dropout probability (default: 0.1)")
    parser.add_argument("--seed", type=int, default=0, help="seed of the inputs, the mask and dropout (default: 0)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU, otherwise cpu)")
    parser.add_argument(
        "--backend", action="append", choices=BACKEND_NAMES, help="check only this backburn backend; may be repeated"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.set_defaults(run_command=functools.partial(_run_command, parser))


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text}")
    return int(text)


def _run_command(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    try:
        case = _make_case(args)
        unsupported_reasons = get_unsupported_reasons(case, args.backend or ())
    except (ValueError, TypeError) as error:
        parser.error(str(error))
    for name, reason in unsupported_reasons.items():
        parser.error(f"backend {name!r} does not support these arguments: {reason}")

    report = run_checks(case, [name for name in BACKEND_NAMES if not args.backend or name in args.backend])
    if args.json:
        check_output.print_json(case, report)
    else:
        check_output.print_tables(case, report)
    if not report.passed:
        parser.exit(1)


def _select_device(name: str | None) -> torch.device:
    gpu_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    valid_names = ["cuda", *gpu_names, "cpu"] if gpu_names else ["cpu"]
    if name is not None and name not in valid_names:
        raise ValueError(f"--device must be one of {', '.join(valid_names)}, got {name}")
    return torch.device(name or valid_names[0])


def _sample_inputs(args: argparse.Namespace, device: torch.device) -> dict[str, Tensor]:
    if args.heads_first:
        raise ValueError("--heads-first requires a file")
    batch_size = args.batch or 2
    seqlen_q = args.length or 1024
    seqlen_k = args.keys or seqlen_q
    num_heads = args.heads or 4
    num_kv_heads = args.key_heads or num_heads
    head_dim = args.head_size or 64
    head_dim_v = args.value_size or head_dim
    shapes = {
        "q": (batch_size, seqlen_q, num_heads, head_dim),
        "k": (batch_size, seqlen_k, num_kv_heads, head_dim),
        "v": (batch_size, seqlen_k, num_kv_heads, head_dim_v),
    }
    dtype = _DTYPES[args.dtype or "bfloat16"]
    return {name: torch.randn(shape, dtype=dtype, device=device) for name, shape in shapes.items()}


def _load_inputs(args: argparse.Namespace, device: torch.device) -> dict[str, Tensor]:
    if size_flags := [_format_flag(name) for name in _SIZE_FLAG_HELP if getattr(args, name)]:
        raise ValueError(f"{' and '.join(size_flags)} cannot be combined with a file, whose tensors set the sizes")
    cpu_tensors, unused_keys = load_tensors(args.file)
    if unused_keys:
        print(f"These keys of {args.file} are not used: {unused_keys}", file=sys.stderr)
    tensors = {name: x.to(device) for name, x in cpu_tensors.items()}
    if "mask" in tensors and args.mask:
        raise ValueError("--mask cannot be combined with a file that contains a mask")
    for name in "qkv":
        x = tensors[name].to(_DTYPES[args.dtype]) if args.dtype else tensors[name]
        if x.dtype not in _DTYPES.values():
            raise ValueError(f"{name} has the unsupported dtype {x.dtype}: pass --dtype to convert it")
        if not (x.numel() and x.isfinite().all()):
            raise ValueError(f"{name} must not be empty, and must be finite in {x.dtype}")
        tensors[name] = x.transpose(1, 2) if args.heads_first else x
    return tensors


def _make_case(args: argparse.Namespace) -> CheckCase:
    device = _select_device(args.device)
    torch.manual_seed(args.seed)
    tensors = _load_inputs(args, device) if args.file else _sample_inputs(args, device)
    q, k, v = (tensors[name] for name in "qkv")
    batch_size, seqlen_q, num_heads, _ = q.shape
    d_out = q.new_empty(batch_size, seqlen_q, num_heads, v.shape[3]).normal_()

    pattern = None
    if "mask" in tensors:
        pattern = make_dense_pattern(tensors["mask"], num_heads)
    elif args.mask:
        pattern = sample_pattern(args.mask, q, k)
    window = None
    if args.window:
        window_left, window_right = (None if bound == -1 else bound for bound in args.window)
        window = (window_left, window_right)
    return CheckCase(
        q, k, v, d_out, pattern, args.causal, window, scale=args.scale, dropout_p=args.dropout, seed=args.seed
    )
