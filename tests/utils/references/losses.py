"""The formula of both losses, and the check against it. It shares no code with the backends."""

import functools

import torch
import torch.nn.functional as F

import backburn as bb
from tests.utils.environment import DEVICE
from tests.utils.references.ops import compute_op_results
from tests.utils.replay_checks import assert_same_results
from tests.utils.tolerance import assert_error_within_bound

IGNORE_INDEX = -100
EVERY_OPTION = {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 5.0, "z_loss": 0.01, "return_entropy": True}


def loss_reference(
    logits=None, x=None, weight=None, bias=None, *, target, ignore_index=IGNORE_INDEX, reduction="mean",
    label_smoothing=0.0, logit_scale=1.0, softcap=None, z_loss=0.0, return_entropy=False,
):  # fmt: skip
    """Return the outputs by name, for either `logits` or the operands of the projection."""
    target = target.long()
    is_valid = target != ignore_index
    if logits is None:
        logits = F.linear(torch.where(is_valid[..., None], x, 0), weight, bias)
    z = torch.where(is_valid[..., None], logits, 0) * logit_scale
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    log_probabilities = z.log_softmax(-1)
    losses = -log_probabilities.gather(-1, torch.where(is_valid, target, 0)[..., None])[..., 0]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * log_probabilities.mean(-1)
    if z_loss:
        losses = losses + z_loss * z.logsumexp(-1) ** 2
    # The sum over the tokens would overflow in float16.
    losses = torch.where(is_valid, losses, 0).to(torch.promote_types(z.dtype, torch.float32))
    divisor = is_valid.sum().clamp(min=1) if reduction == "mean" else 1
    outputs = {"loss": losses if reduction == "none" else losses.sum() / divisor}
    if return_entropy:
        terms = log_probabilities.exp() * log_probabilities.masked_fill(log_probabilities == -torch.inf, 0)
        outputs["entropy"] = torch.where(is_valid, -terms.sum(-1), 0)
    return outputs


def call_loss(*, target, **arguments):
    """Call the loss that takes `arguments`, and return its outputs by name."""
    function = bb.cross_entropy if "logits" in arguments else bb.linear_cross_entropy
    outputs = function(target=target, **arguments)
    return dict(zip(("loss", "entropy"), outputs, strict=True)) if isinstance(outputs, tuple) else {"loss": outputs}


def make_target(shape, vocabulary_size, ignored_fraction=0.25):
    target = torch.randint(vocabulary_size, shape, device=DEVICE)
    ignored_indices = torch.randperm(target.numel(), device=DEVICE)[: int(ignored_fraction * target.numel())]
    target.view(-1)[ignored_indices] = IGNORE_INDEX
    return target


def make_output_gradients(target, reduction="mean", return_entropy=False, **other_options):
    """Return random gradients. That of a scalar loss is fixed, because a tiny one would underflow in float16."""
    d_loss = torch.randn(target.shape, device=DEVICE) if reduction == "none" else torch.full((), -1.5, device=DEVICE)
    return {"loss": d_loss} | ({"entropy": torch.randn(target.shape, device=DEVICE)} if return_entropy else {})


def compute_loss_results(inputs, target, output_gradients=None, function=call_loss, **options):
    """Return the outputs and the gradient of each of `inputs` by name."""
    if output_gradients is None:
        output_gradients = make_output_gradients(target, **options)
    return compute_op_results(functools.partial(function, target=target, **options), inputs, output_gradients)


def compute_uncancelled_gradients(inputs, target, output_gradients, **options):
    """A parameter's gradient sums terms of either sign over the tokens. Return the norm of those terms, by name."""
    if "weight" not in inputs:
        return {}
    is_valid = target.long() != options.get("ignore_index", IGNORE_INDEX)
    x = torch.where(is_valid[..., None], inputs["x"], 0)
    logits = F.linear(x, inputs["weight"], inputs.get("bias"))
    d_logits = compute_loss_results({"logits": logits}, target, output_gradients, loss_reference, **options)["dlogits"]
    squares = d_logits[is_valid].square()
    return {"dweight": (squares.T @ x[is_valid].square()).sqrt(), "dbias": squares.sum(0).sqrt()}


def assert_loss_close(inputs, target, output_gradients=None, **options):
    """Assert that both passes meet the tolerance rule and modify no input. Return the results."""
    if output_gradients is None:
        output_gradients = make_output_gradients(target, **options)
    provided_tensors = [*inputs.values(), target, *output_gradients.values()]
    original_tensors = [x.clone() for x in provided_tensors]
    actual = compute_loss_results(inputs, target, output_gradients, **options)
    assert_same_results(provided_tensors, original_tensors)

    float64_inputs = {name: x.double() for name, x in inputs.items()}
    exact = compute_loss_results(float64_inputs, target, output_gradients, loss_reference, **options)
    low_precision = compute_loss_results(inputs, target, output_gradients, loss_reference, **options)
    uncancelled = exact | compute_uncancelled_gradients(float64_inputs, target, output_gradients, **options)
    dtype = next(iter(inputs.values())).dtype
    assert actual.keys() == exact.keys()
    for name, result in actual.items():
        assert result.dtype == (torch.float32 if name in ("loss", "entropy") else dtype), name
        assert low_precision[name][exact[name].isfinite()].isfinite().all(), f"the bound for {name} is infinite"
        assert_error_within_bound(name, result, exact[name], low_precision[name], uncancelled[name], dtype)
    return actual
