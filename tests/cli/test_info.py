"""`backburn info`."""

import torch

from backburn.cli.main import main
from backburn.runtime.backends import BACKEND_NAMES
from tests.utils.environment import DEVICE, get_skip_reason


def test_info_lists_versions_and_backend_support(capsys):
    main(["info"])
    versions, first_device, *_ = capsys.readouterr().out.split("\n\n")
    assert ["torch", torch.__version__] in [line.split() for line in versions.splitlines()]
    device_line, *backend_lines = first_device.splitlines()
    assert device_line.startswith(DEVICE)
    for name, line in zip(BACKEND_NAMES, backend_lines, strict=True):
        reason = get_skip_reason(name)
        assert line.split(maxsplit=1) == [name, f"no: {reason}" if reason else "yes"]
