"""The checks of `backburn check`: error against float64, determinism, finite differences and the dropout rate."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from backburn.attn.interface import explain
from backburn.precision.case import CheckCase
from backburn.precision.implementations import BASELINES, Implementation, make_backburn_implementation
from backburn.precision.reference import (
    GRADIENT_NAMES,
    RESULT_NAMES,
    Float64Reference,
    compute_reference,
    compute_rms,
    compute_tolerance,
)
from backburn.precision.report import CheckTable, Report
from backburn.runtime.backends import BackendName, backend

_DETERMINISM_RUN_COUNT = 4
_DROPOUT_PROBABILITIES = (0.001, 0.01, 0.1, 0.25, 0.5, 0.9)
_LOG_INVERSE_ALPHA = math.log(2e9)  # a correct dropout rate fails the two-sided test with a probability below 1e-9
_NOISE_STANDARD_DEVIATIONS = 6  # the rounding noise that a finite difference may contain


def get_unsupported_reasons(case: CheckCase, backend_names: Sequence[BackendName]) -> dict[BackendName, str]:
    """Return the reason of each backend that does not support `case`. Invalid arguments raise, as in `bb.attention`."""
    explain(*case.qkv, **case.options)
    reasons = {}
    for name in backend_names:
        try:
            with backend(name):
                explain(*case.qkv, **case.options)
        except ValueError as error:
            _, _, reasons[name] = str(error).partition(": ")  # the text before the colon only names the backend
    return reasons


def run_checks(case: CheckCase, backend_names: Sequence[BackendName]) -> Report:
    unsupported_reasons = get_unsupported_reasons(case, backend_names)
    implementations = []
    skip_reasons = {}
    for name in backend_names:
        implementation = make_backburn_implementation(name)
        if name in unsupported_reasons:
            skip_reasons[implementation.name] = unsupported_reasons[name]
        else:
            implementations.append(implementation)

    # Each library generates its own dropout mask, so the baselines can be compared with float64 only without dropout.
    check_without_dropout = _AccuracyCheck(case._replace(dropout_p=0.0), implementations)
    check_as_requested = _AccuracyCheck(case, implementations) if case.dropout_p else check_without_dropout
    tables = check_without_dropout.tables | check_as_requested.tables
    tables["finite_difference"] = _check_finite_differences(case, check_as_requested.reference, implementations)
    tables["drop_rate"] = _check_dropout_rates(case, implementations)

    # The baselines run last, because a fault in one of their kernels would invalidate the CUDA context.
    for baseline in BASELINES:
        try:
            check_without_dropout.add_implementation(baseline)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            is_unsupported = reason.startswith("No ")  # "No available kernel" or "No viable backend"
            skip_reasons[baseline.name] = "PyTorch has no such kernel for this call" if is_unsupported else reason
    return Report(tables, skip_reasons)


class _AccuracyCheck:
    """Measures each implementation's errors on one case, and counts the elements that differ between its runs."""

    def __init__(self, case: CheckCase, implementations: list[Implementation]) -> None:
        self.case = case
        self.reference = Float64Reference(case)
        self.error_tables = {
            metric_name: CheckTable(f"{metric_name} error against float64, {_format_dropout(case)}", tolerances)
            for metric_name, tolerances in self.reference.tolerances.items()
        }
        self.determinism_table = CheckTable(
            f"Elements whose bits change in {_DETERMINISM_RUN_COUNT} runs, {_format_dropout(case)}",
            tolerances=dict.fromkeys(RESULT_NAMES, 0),
        )
        for implementation in implementations:
            self.add_implementation(implementation)

    @property
    def tables(self) -> dict[str, CheckTable]:
        suffix = "_with_dropout" if self.case.dropout_p else ""
        tables = {f"{metric_name.lower()}_error{suffix}": table for metric_name, table in self.error_tables.items()}
        return tables | {f"bits{suffix}": self.determinism_table}

    def add_implementation(self, implementation: Implementation) -> None:
        first_results = implementation.run_forward_backward(self.case)
        has_changed = {name: torch.zeros_like(x, dtype=torch.bool) for name, x in first_results.items()}
        for _ in range(_DETERMINISM_RUN_COUNT - 1):
            for name, x in implementation.run_forward_backward(self.case).items():
                has_changed[name] |= _view_as_integers(x) != _view_as_integers(first_results[name])
        for metric_name, table in self.error_tables.items():
            table.add_row(implementation, self.reference.compute_errors(first_results, metric_name))
        self.determinism_table.add_row(implementation, {name: int(x.sum()) for name, x in has_changed.items()})


def _format_dropout(case: CheckCase) -> str:
    return f"dropout {case.dropout_p:g}" if case.dropout_p else "no dropout"


def _view_as_integers(x: Tensor) -> Tensor:
    return x.view(torch.int16 if x.itemsize == 2 else torch.int32)


def _compute_inner_product(x: Tensor, y: Tensor) -> float:
    return (x.double() * y.double()).sum().item()


def _compute_exact_difference(plus_case: CheckCase, minus_case: CheckCase) -> tuple[float, float]:
    """Return the float64 difference in `sum(O * dO)` between two cases, and a bound on its rounding noise.

    The bound assumes that the errors in O are independent and as large as the tolerance allows.
    """
    d_out = plus_case.d_out
    losses = []
    tolerances = []
    for case in (plus_case, minus_case):
        exact = compute_reference(case, torch.float64, with_gradients=False)["O"]
        low_precision = compute_reference(case, d_out.dtype, with_gradients=False)["O"]
        losses.append(_compute_inner_product(exact, d_out))
        tolerances.append(compute_tolerance(compute_rms, exact, low_precision, uncancelled=exact, dtype=d_out.dtype))
    plus_loss, minus_loss = losses
    d_out_norm = math.sqrt(_compute_inner_product(d_out, d_out))
    return plus_loss - minus_loss, _NOISE_STANDARD_DEVIATIONS * math.hypot(*tolerances) * d_out_norm


def _check_finite_differences(
    case: CheckCase, reference: Float64Reference, implementations: list[Implementation]
) -> CheckTable:
    """Check that each backend's gradients predict the central difference of its own `sum(O * dO)`, with a fixed seed.

    Each input is perturbed along its gradient, by a step whose effect exceeds the rounding noise. The truncation error
    of that step is measured in float64 and subtracted. The tolerance covers the allowed errors in O and the gradient.
    """
    table = CheckTable(f"Finite difference against gradient, relative gap, {_format_dropout(case)}", tolerances={})
    finfo = torch.finfo(case.q.dtype)
    all_results = [implementation.run_forward_backward(case) for implementation in implementations]
    for implementation in implementations:
        table.add_row(implementation, values={})

    for input_name, x, gradient_name in zip("qkv", case.qkv, GRADIENT_NAMES, strict=True):
        exact_gradient = reference.results[gradient_name]
        step_rms = finfo.eps ** (1 / 3) / 4 * compute_rms(x)
        step = exact_gradient * (step_rms / (compute_rms(exact_gradient) or 1))
        x_plus = (x + step).clamp(finfo.min, finfo.max).to(x.dtype)
        x_minus = (x - step).clamp(finfo.min, finfo.max).to(x.dtype)
        plus_case = _replace_input(case, input_name, x_plus)
        minus_case = _replace_input(case, input_name, x_minus)
        delta_x = x_plus.double() - x_minus  # differs from `2 * step` by the rounding to `x.dtype`

        exact_difference, noise_bound = _compute_exact_difference(plus_case, minus_case)
        truncation_error = exact_difference - _compute_inner_product(exact_gradient, delta_x)
        # By the Cauchy-Schwarz inequality, this bounds the effect of a gradient error that is within its tolerance.
        gradient_error_bound = reference.tolerances["RMS"][gradient_name] * compute_rms(delta_x) * delta_x.numel()
        tolerance = noise_bound + gradient_error_bound
        normalizer = max(abs(exact_difference), tolerance) if 0 < tolerance < math.inf else abs(exact_difference) or 1
        table.tolerances[gradient_name] = math.inf if math.isnan(tolerance) else tolerance / normalizer

        for implementation, row, results in zip(implementations, table.rows, all_results, strict=True):
            delta_out = implementation.forward(plus_case).double() - implementation.forward(minus_case)
            measured_difference = _compute_inner_product(delta_out, case.d_out)
            predicted_difference = _compute_inner_product(results[gradient_name], delta_x)
            row.values[gradient_name] = abs(measured_difference - truncation_error - predicted_difference) / normalizer
    return table


def _replace_input(case: CheckCase, input_name: str, x: Tensor) -> CheckCase:
    inputs = {"q": case.q, "k": case.k, "v": case.v, input_name: x}
    return case._replace(q=inputs["q"], k=inputs["k"], v=inputs["v"])


def _check_dropout_rates(case: CheckCase, implementations: list[Implementation]) -> CheckTable:
    """Measure the fraction of attention probabilities that each backend drops.

    With equal scores and V as the identity matrix, O is the matrix of probabilities, so its zeros are the dropped ones.
    """
    batch_size, _, num_kv_heads, head_dim = case.k.shape
    seqlen_k = case.v.shape[3]  # makes V square
    identity = torch.eye(seqlen_k, dtype=case.v.dtype, device=case.v.device)
    probe_case = CheckCase(
        q=case.q.new_zeros(case.q.shape),
        k=case.k.new_zeros(batch_size, seqlen_k, num_kv_heads, head_dim),
        v=identity[None, :, None].repeat(batch_size, 1, num_kv_heads, 1),
        d_out=case.d_out,
        seed=case.seed,
    )
    sample_count = case.d_out.numel()
    expected_rates = {f"{dropout_p:g}": dropout_p for dropout_p in _DROPOUT_PROBABILITIES}
    tolerances = {column: _compute_bernstein_bound(p, sample_count) for column, p in expected_rates.items()}
    table = CheckTable(f"Measured drop rate over {sample_count:,} weights, by dropout_p", tolerances, expected_rates)
    for implementation in implementations:
        measured_rates = {}
        for column, dropout_p in expected_rates.items():
            is_dropped = implementation.forward(probe_case._replace(dropout_p=dropout_p)) == 0
            measured_rates[column] = int(is_dropped.sum()) / sample_count
        table.add_row(implementation, measured_rates)
    return table


def _compute_bernstein_bound(p: float, sample_count: int) -> float:
    """Bound the deviation from `p` of the mean of Bernoulli samples.

    Unlike a multiple of the standard deviation, Bernstein's inequality also holds when few drops are expected.
    """
    variance_term = math.sqrt(2 * _LOG_INVERSE_ALPHA * p * (1 - p) / sample_count)
    return variance_term + 2 * _LOG_INVERSE_ALPHA / (3 * sample_count)
