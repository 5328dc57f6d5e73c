"""The tolerance rule that every operator's tests share."""

import torch

ERROR_NORMS = {"max": lambda x: x.abs().max(), "RMS": lambda x: x.square().mean().sqrt()}


def assert_error_within_bound(name, actual, exact, low_precision_reference, uncancelled, dtype):
    """Bound the maximum error and the RMS error of `actual`, both measured against the float64 result `exact`.

    Each may be twice that of `low_precision_reference`, which is the formula evaluated in `dtype`, plus one rounding
    error of `dtype`. The rounding error is taken at the magnitude of `exact`, or at that of `uncancelled`, the terms
    before cancellation, if those are larger. Infinite elements must match exactly.
    """
    assert actual.shape == exact.shape, name
    is_finite = exact.isfinite()
    assert torch.equal(actual[~is_finite].double(), exact[~is_finite]), name
    if not is_finite.any():
        return
    for norm_name, compute_norm in ERROR_NORMS.items():
        error = compute_norm((actual.double() - exact)[is_finite])
        reference_error = compute_norm((low_precision_reference.double() - exact)[is_finite])
        magnitude = max(compute_norm(exact[is_finite]), compute_norm(uncancelled[is_finite]))
        rounding_error = torch.finfo(dtype).eps * magnitude
        assert error <= 2 * reference_error + rounding_error, (
            f"{norm_name} error of {name} is {error}, with {reference_error} for the low-precision reference "
            f"and a rounding error of {rounding_error}"
        )
