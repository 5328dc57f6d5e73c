"""A dispatch mode for tests that assert which operators a call runs."""

from torch.utils._python_dispatch import TorchDispatchMode


class OperatorLog(TorchDispatchMode):
    """Record each operator that is not a view in `operators`, and its positional arguments in `arguments`."""

    def __init__(self):
        super().__init__()
        self.operators = []
        self.arguments = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view:
            self.operators.append(op)
            self.arguments.append(args)
        return op(*args, **kwargs or {})
