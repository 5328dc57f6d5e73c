"""Make operators differentiable.

An operator's derivative is two pure functions: one selects the state to save, and one computes the gradients from that
state. One `torch.autograd.Function` runs them for every operator. Its forward and backward bodies are functions of
tensors alone, so the eager fast path can replace them by replays.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from backburn.runtime import torch_private
from backburn.runtime.library import Operator
from backburn.runtime.schema import Schema

type GradientsByName = Mapping[str, Tensor | None]


class _TensorPlaceholder:
    """Marks the position of a tensor in a template."""


def _split_tensors(values: Any, tensors: list[Tensor], names: list[str]) -> Any:
    """Return the `NamedTuple` `values` as a template without tensors. Append each tensor and its field name."""
    fields = list(values)
    for index, value in enumerate(fields):
        if isinstance(value, Tensor):
            tensors.append(value)
            names.append(values._fields[index])
            fields[index] = _TensorPlaceholder
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            fields[index] = _split_tensors(value, tensors, names)
    return type(values)(*fields)


def _fill_template(template: Any, tensors: Iterator[Tensor]) -> Any:
    """Invert `_split_tensors`."""
    fields = list(template)
    for index, value in enumerate(fields):
        if value is _TensorPlaceholder:
            fields[index] = next(tensors)
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            fields[index] = _fill_template(value, tensors)
    return type(template)(*fields)


class DifferentiableFunction[ArgsT: tuple, OutputsT]:
    """A function of an operator's arguments together with its derivative.

    Args:
        name: The name of the autograd node, as profiles and errors show it.
        compute_outputs: The forward pass, which runs below autograd.
        make_saved_state: Takes the arguments and the outputs, and returns a `NamedTuple` for the backward pass. The
            tensors in it are saved through autograd, so hooks and checkpointing apply to them.
        compute_gradients: Takes the saved state and one gradient for each output, which is None for an unused output.
            It returns the gradients by the names of the arguments.
        non_differentiable_outputs: The names of the outputs that have no gradient.
    """

    def __init__(
        self,
        name: str,
        schema: Schema[ArgsT, OutputsT],
        compute_outputs: Callable[[ArgsT], OutputsT],
        make_saved_state: Callable[[ArgsT, OutputsT], tuple],
        compute_gradients: Callable[..., GradientsByName],
        non_differentiable_outputs: Sequence[str] = (),
    ) -> None:
        self.schema = schema
        self.compute_outputs = compute_outputs
        self.make_saved_state = make_saved_state
        self.compute_gradients = compute_gradients
        self.non_differentiable_indices = [schema.outputs_type._fields.index(x) for x in non_differentiable_outputs]
        self.argument_names = {argument.name for argument in schema.arguments}
        self.node_type: Any = type(name, (_Node,), {})
        # `Function.apply` only adds support for function transforms, which the eager fast path has ruled out.
        self.apply_without_transforms = super(torch.autograd.Function, self.node_type).apply  # type: ignore[misc]

    def bind_args(self, args: ArgsT, call_type: type["BoundCall"]) -> tuple["BoundCall", list[Tensor]]:
        """Separate `args` into a call that holds the non-tensor values, and the tensors to apply it to."""
        tensors: list[Tensor] = []
        tensor_names: list[str] = []
        return call_type(self, _split_tensors(args, tensors, tensor_names), tensor_names), tensors

    def __call__(self, args: ArgsT) -> OutputsT:
        call, tensors = self.bind_args(args, BoundCall)
        return self.schema.unflatten_outputs(self.node_type.apply(call, *tensors))


class BoundCall:
    """The forward and backward bodies of a `DifferentiableFunction` whose non-tensor arguments are fixed."""

    def __init__(self, function: DifferentiableFunction, args_template: tuple, tensor_names: list[str]) -> None:
        self.function = function
        self.args_template = args_template
        self.tensor_names = tensor_names
        self.saved_template: tuple = ()
        # The eager fast path sets these to replays of `run_forward` and `run_backward`.
        self.forward_replay: Callable[..., tuple] | None = None
        self.backward_replay: Callable[..., tuple] | None = None

    def run_forward(self, *tensors: Tensor) -> tuple[Any, list[Tensor]]:
        """Return the outputs and the tensors to save."""
        args = _fill_template(self.args_template, iter(tensors))
        with torch_private.dispatch_below_autograd():
            outputs = self.function.compute_outputs(args)
        saved_tensors: list[Tensor] = []
        self.saved_template = _split_tensors(self.function.make_saved_state(args, outputs), saved_tensors, [])
        return self.function.schema.flatten_outputs(outputs), saved_tensors

    def run_backward(self, output_count: int, *tensors: Any) -> tuple[Tensor | None, ...]:
        """Return one gradient for each tensor argument. `tensors` are the output gradients, then the saved tensors."""
        saved_state = _fill_template(self.saved_template, iter(tensors[output_count:]))
        gradients = self.function.compute_gradients(saved_state, *tensors[:output_count])
        for name in gradients:
            assert name in self.function.argument_names, f"a gradient was returned for {name}, which is no argument"
        return tuple(gradients.get(name) for name in self.tensor_names)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: BoundCall, *tensors: Tensor) -> Any:
        outputs, saved_tensors = (call.forward_replay or call.run_forward)(*tensors)
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved_tensors)
        if indices := call.function.non_differentiable_indices:
            ctx.mark_non_differentiable(*[outputs[index] for index in indices if outputs[index] is not None])
        return outputs

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.call
        # A replay bypasses autograd, so it cannot record a second derivative or carry a tangent.
        can_replay = not (
            is_dynamo_compiling()
            or call.backward_replay is None
            or torch.is_grad_enabled()
            or torch_private.is_forward_ad_enabled()
        )
        run_backward = call.backward_replay if can_replay else call.run_backward
        return None, *run_backward(len(output_gradients), *output_gradients, *ctx.saved_tensors)


def register_autograd[ArgsT: tuple, OutputsT](
    op: Operator[ArgsT, OutputsT],
    make_saved_state: Callable[[ArgsT, OutputsT], tuple],
    compute_gradients: Callable[..., GradientsByName],
    non_differentiable_outputs: Sequence[str] = (),
) -> DifferentiableFunction[ArgsT, OutputsT]:
    """Register the derivative of `op` and return it. `DifferentiableFunction` describes the parameters."""
    node_name = op.name.title().replace("_", "")
    function = DifferentiableFunction(
        node_name, op.schema, op, make_saved_state, compute_gradients, non_differentiable_outputs
    )
    op.register_kernel("Autograd", op.flatten_function(function))
    return function


class _NoDoubleBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator_name: str, function: Callable, *values: Any) -> Any:
        ctx.operator_name = operator_name
        outputs = function(*values)
        return tuple(outputs) if isinstance(outputs, list) else outputs

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> None:
        raise NotImplementedError(f"{ctx.operator_name} has no second derivative")


def call_without_double_backward(operator_name: str, function: Callable, *values: Any) -> Any:
    """Call `function(*values)` in a backward pass, such that differentiating its outputs raises.

    Under `create_graph=True` the outputs stay in the graph, so that a second derivative is not silently zero.
    """
    if not torch.is_grad_enabled():
        return function(*values)
    return _NoDoubleBackward.apply(operator_name, function, *values)


def call_backward_op[ArgsT: tuple, OutputsT](op: Operator[ArgsT, OutputsT], args: ArgsT) -> OutputsT:
    """Call the operator `op`, which computes gradients and has no derivative itself."""
    if not torch.is_grad_enabled():
        return op(args)
    operator_name = f"backburn.{op.name.removesuffix('_backward')}"
    outputs = call_without_double_backward(operator_name, op.overload, *op.schema.flatten_args(args))
    return op.schema.unflatten_outputs(outputs)
