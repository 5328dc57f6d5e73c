"""Verify a converted model against the stock model in float32, at the real widths but with two layers."""

from torch import Tensor, nn

from backburn.bench.case import assert_relative_error, compute_relative_error
from backburn.bench.steps.stacks import Stack
from backburn.bench.steps.workloads import Batch, StepWorkload

# The float32 reference must fit beside other processes, so these dimensions are capped.
_MAX_CONFIG_VALUES = {"vocab_size": 16384, "num_experts": 16}
_MAX_BATCH_SIZE = 2
_MAX_SEQLEN = 1024

# The tolerance is a multiple of the stock model's error in bfloat16, plus a constant. The multiple covers tokens that
# are routed to other experts: their error grows with the square root of the rounding error, which is 16 times as
# large in FP8.
_BFLOAT16_TOLERANCE = (2, 0.03)
_FP8_TOLERANCE = (4, 0.25)
_LOSS_TOLERANCE = 0.005


def reduce_workload(workload: StepWorkload) -> StepWorkload:
    config = workload.config
    overrides = {key: min(config[key], limit) for key, limit in _MAX_CONFIG_VALUES.items() if key in config}
    reduced = workload.reduce_to_two_layers().override_config(**overrides)
    return reduced._replace(
        batch_size=min(workload.batch_size, _MAX_BATCH_SIZE), seqlen=min(workload.seqlen, _MAX_SEQLEN)
    )


def _compute_loss_and_gradients(model: nn.Module, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    loss = model(**batch).loss
    loss.backward()
    return loss.detach(), {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def verify_step(workload: StepWorkload, stack: Stack, device: str) -> None:
    """Raise `AssertionError` if the loss or any gradient of `stack` is wrong."""
    workload = reduce_workload(workload)
    batch = next(workload.generate_batches(device))
    actual_loss, actual_gradients = _compute_loss_and_gradients(stack.build_model(workload, device), batch)
    _, stock_gradients = _compute_loss_and_gradients(workload.build_model(device), batch)
    expected_loss, expected_gradients = _compute_loss_and_gradients(workload.build_model(device).float(), batch)

    prefix = f"{workload.model_name} with {stack.name}"
    assert_relative_error(f"{prefix}: the loss", actual_loss, expected_loss, _LOSS_TOLERANCE)
    if missing_names := expected_gradients.keys() - actual_gradients.keys():
        raise AssertionError(f"{prefix}: these parameters have no gradient: {sorted(missing_names)}")
    multiple, constant = _FP8_TOLERANCE if stack.uses_fp8 else _BFLOAT16_TOLERANCE
    for name, expected in expected_gradients.items():
        tolerance = multiple * compute_relative_error(stock_gradients[name], expected) + constant
        assert_relative_error(f"{prefix}: the gradient of {name}", actual_gradients[name], expected, tolerance)
