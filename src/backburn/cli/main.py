"""The entry point of the `backburn` command."""

import argparse
from collections.abc import Sequence

from backburn.cli import bench, check, info


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="backburn", description="Transformer-training kernels for PyTorch.")
    subparsers = parser.add_subparsers(required=True, metavar="command")
    for name, module in (("check", check), ("bench", bench), ("info", info)):
        module.configure_parser(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    args.run_command(args)
