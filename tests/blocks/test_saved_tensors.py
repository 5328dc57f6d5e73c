"""A block's last backward pass overwrites its saved tensors, and a pass that retains the graph does not."""

import pytest
import torch

from tests.blocks.cases import ATTENTION, MLP, each_precision
from tests.utils.environment import DEVICE, HALF_DTYPE
from tests.utils.references.blocks import TABLE_NAMES, make_block_inputs, run_block
from tests.utils.replay_checks import assert_same_results

pytestmark = pytest.mark.manual_replay  # the verification of replays retains every graph

UNGATED_MLP = MLP._replace(widths=(64,), is_gated=False)


def make_backward(options, inputs):
    """Run the forward pass, and return a function that backpropagates a multiple of fixed output gradients."""
    leaves = {name: x.detach().requires_grad_(name not in TABLE_NAMES) for name, x in inputs.items()}
    outputs = list(run_block(options, leaves).values())
    trainable = [x for x in leaves.values() if x.requires_grad]

    def run_backward(factor, **grad_options):
        return torch.autograd.grad(outputs, trainable, [y.detach().cos() * factor for y in outputs], **grad_options)

    return run_backward


@each_precision
@pytest.mark.parametrize("options", [ATTENTION, MLP, UNGATED_MLP], ids=["attention", "mlp", "ungated mlp"])
def test_last_backward_pass_matches_a_retained_one(backend, options, granularity):
    """The first pass has larger gradients, so an amax that it left behind would change the FP8 scales."""
    options = options._replace(granularity=granularity, token_shape=(1, 5))
    inputs = make_block_inputs(options)
    expected = make_backward(options, inputs)(1.0, retain_graph=True)
    run_backward = make_backward(options, inputs)
    run_backward(37.0, retain_graph=True)
    assert_same_results(run_backward(1.0, retain_graph=True), expected)
    assert_same_results(run_backward(1.0), expected)


def test_in_place_gradient_with_several_partial_tiles(backend):
    options = MLP._replace(widths=(333, 333), token_shape=(1, 301 if DEVICE == "cuda" else 9))
    inputs = make_block_inputs(options)
    assert_same_results(make_backward(options, inputs)(1.0), make_backward(options, inputs)(1.0, retain_graph=True))


@each_precision
def test_retry_after_a_failed_backward_pass_raises(layer_backend, granularity):
    """Kernels do not increment a tensor's version, so autograd would not detect the overwritten pre-activation."""
    options = MLP._replace(granularity=granularity, token_shape=(1, 5))
    inputs = make_block_inputs(options)
    inputs["x"].requires_grad_()
    y = run_block(options, inputs)["y0"]

    def raise_out_of_memory(*gradients):
        raise torch.OutOfMemoryError

    with y.grad_fn.register_hook(raise_out_of_memory), pytest.raises(torch.OutOfMemoryError):
        y.backward(torch.ones_like(y))
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        y.backward(torch.ones_like(y))


@pytest.mark.parametrize("dtype", [HALF_DTYPE, torch.float32], ids=str)
@pytest.mark.parametrize("retain_graph", [False, True])
def test_only_the_last_pass_overwrites_the_preactivation(dtype, retain_graph):
    inputs = make_block_inputs(MLP, dtype)
    saved = []

    def record_tensor(x):
        saved.append((x.detach(), x.detach().clone()))
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda x: x):
        run_backward = make_backward(MLP, inputs)
    gradients = run_backward(1.0, retain_graph=retain_graph)
    changed_widths = [x.shape[-1] for x, original in saved if not torch.equal(x, original)]
    assert changed_widths == ([] if retain_graph else [sum(MLP.widths)])
    assert_same_results(gradients, make_backward(MLP, inputs)(1.0, retain_graph=True))
