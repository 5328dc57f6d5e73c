"""`Mask`, the public object that holds a mask's rules, its shape and its cached block metadata."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.masks.block_layout import BlockMask
from backburn.masks.build import build_block_mask, can_reuse_block_mask
from backburn.masks.density import compute_density
from backburn.masks.rules import (
    MAX_POSITION,
    Rules,
    evaluate_rules,
    get_rule_tensors,
    intersect_masks,
    repeat_heads,
    shift_windows,
)
from backburn.runtime.backends import get_forced_backend
from backburn.runtime.symbolic import is_statically_true
from backburn.runtime.validation import normalize_count

_MAX_REPR_PIXELS = 16  # along each dimension
_SAMPLES_PER_PIXEL = 8
_MIN_REPR_LENGTH = 8  # for a mask that has no length

type _GlobalWindows = tuple[tuple[int, int], ...]  # the `(n_global, window)` arguments of `global_window` calls


# Pickled masks refer to `Shape` and `Mask` by module and name, and pass their arguments by position.
class Shape(NamedTuple):
    """The shape of a mask. A batch size or head count of 1 is broadcast, and a length of None matches any length."""

    batches: int = 1
    heads: int = 1
    queries: int | None = None
    keys: int | None = None


class Mask:
    """Selects the keys to which each query attends. Create one with `backburn.masks`, and intersect masks with `&`.

    A mask is immutable, and holds no reference to the tensors from which it was created.
    """

    ndim = 4  # transformers passes an `attention_mask` through unchanged if it has this `ndim` and a `shape`

    def __init__(
        self,
        rules: Rules,
        shape: Shape,
        causal: bool = False,
        is_key_only: bool = False,
        global_windows: _GlobalWindows = (),
    ) -> None:
        """Initialize the mask, and build its block metadata if it has a device and a length.

        Args:
            causal: Whether attention applies `causal=True` with this mask.
            is_key_only: Whether `rules` are the same for all queries.
            global_windows: Windows that have no device yet. They become part of `rules` if `rules` has a tensor.
        """
        rule_tensors = get_rule_tensors(rules)
        if global_windows and rule_tensors:
            rules = intersect_masks(rules, _make_window_rules(global_windows, rule_tensors[0].device))
            global_windows = ()
        self.shape = shape
        self.causal = causal
        self._rules = rules
        self._is_key_only = is_key_only
        self._global_windows = global_windows
        self._cache_entry: tuple[tuple[object, ...], BlockMask] | None = None
        # Compiled code and CUDA graphs cannot use `_cache_entry`. Their layers share the metadata that is built here.
        self._prebuilt_backend = get_forced_backend()
        self._prebuilt_block_mask: BlockMask | None = None
        seqlens = _infer_seqlens(shape.queries, shape.keys)
        if seqlens is not None and rule_tensors:
            self._prebuilt_block_mask = self._build_block_mask(*seqlens, rule_tensors[0].device)

    def __reduce__(self) -> tuple[type["Mask"], tuple[Rules, Shape, bool, bool, _GlobalWindows]]:
        """Pickle the mask without its block metadata, since it may be loaded on another device."""
        return Mask, (self._rules, self.shape, self.causal, self._is_key_only, self._global_windows)

    @property
    def device(self) -> torch.device | None:
        """The device of the mask's tensors, or None for a mask without tensors, which works on any device."""
        rule_tensors = get_rule_tensors(self._rules)
        return rule_tensors[0].device if rule_tensors else None

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Mask":
        """Return the mask on `device`."""
        device = torch.device(device)
        if self.device is None:
            return Mask(_make_window_rules(self._global_windows, device), self.shape)
        # The constructor reads the copies at once. Only a GPU stream orders those reads after an asynchronous copy.
        non_blocking = non_blocking and device.type != "cpu"
        rules = Rules(*(None if x is None else x.to(device, non_blocking=non_blocking) for x in self._rules))
        if get_rule_tensors(rules)[0].device == self.device:
            return self
        return Mask(rules, self.shape, self.causal, self._is_key_only)

    def __and__(self, other: "Mask") -> "Mask":
        """Return the mask in which a query attends to a key only if it does so in both operands."""
        if not isinstance(other, Mask):
            raise TypeError(
                f"a Mask can be combined only with another Mask, got {type(other).__name__}; "
                "convert a bool tensor with `bb.masks.from_dense`"
            )
        if self.device is not None and other.device is not None and self.device != other.device:
            raise ValueError(f"masks must be on one device to be combined, got {self.device} and {other.device}")
        shape = _broadcast_shapes(self.shape, other.shape)
        return Mask(
            intersect_masks(self._rules, other._rules),
            shape,
            causal=self.causal or other.causal,
            is_key_only=self._is_key_only and other._is_key_only,
            global_windows=self._global_windows + other._global_windows,
        )

    __rand__ = __and__

    def to_dense(self, Sq: int | None = None, Sk: int | None = None) -> Tensor:
        """Return a bool `[B, H, Sq, Sk]` that is True where a query attends to a key.

        An omitted length defaults to the mask's length, or to the other length if the mask has none. The last query is
        aligned with the last key, as with attention's default `q_offset`.
        """
        seqlen_q, seqlen_k = self._resolve_seqlens(Sq, Sk)
        q_idx = torch.arange(seqlen_q, device=self._device_or_default)
        kv_idx = torch.arange(seqlen_k, device=self._device_or_default)
        return self._evaluate(q_idx, kv_idx, seqlen_k - seqlen_q).contiguous()

    @property
    def density(self) -> float:
        """The fraction of scores that are unmasked. A mask that has only one length is taken to be square."""
        seqlens = _infer_seqlens(self.shape.queries, self.shape.keys)
        if seqlens is None:
            raise ValueError("density requires a sequence length, but this mask has none: create it with `length`")
        seqlen_q, seqlen_k = seqlens
        device = self._device_or_default
        return compute_density(self._get_rules(device, seqlen_k - seqlen_q), seqlen_q, seqlen_k, self.causal, device)

    def __repr__(self) -> str:
        fields = [f"{name}={'any' if size is None else size}" for name, size in self.shape._asdict().items()]
        if self.causal:
            fields.append("causal")
        if self.device is not None:
            fields.append(f"device={self.device}")
        title = f"Mask({', '.join(fields)})"
        if 0 in self.shape or self._device_or_default.type == "meta":
            return title
        if seqlens := _infer_seqlens(self.shape.queries, self.shape.keys):
            return "\n".join([title, *self._render_rows(*seqlens)])
        length = _MIN_REPR_LENGTH
        windows = self._get_rules(self._device_or_default).windows
        if windows is not None:  # the rendering should extend beyond every finite bound
            finite_bounds = windows[0].where(windows[0] < MAX_POSITION, 0)
            length = max(length, 2 * int(finite_bounds.sum()))
        return "\n".join([f"{title} at length {length}", *self._render_rows(length, length)])

    def _render_rows(self, seqlen_q: int, seqlen_k: int) -> list[str]:
        """Render the first head of the first batch element as text, with queries as rows. A long mask is sampled."""
        device = self._device_or_default

        def sample_indices(seqlen: int) -> Tensor:
            sample_count = min(seqlen, _MAX_REPR_PIXELS) * _SAMPLES_PER_PIXEL
            return torch.arange(sample_count, device=device) * seqlen // sample_count

        def render_pixel(density: float) -> str:
            return {0.0: "· ", 1.0: "██"}.get(density, "░░")

        first_head_rules = Rules(*(None if x is None else x[:1, :1] for x in self._get_rules(device)))
        q_idx = sample_indices(seqlen_q)
        kv_idx = sample_indices(seqlen_k)
        is_unmasked = self._evaluate(q_idx, kv_idx, seqlen_k - seqlen_q, first_head_rules)[0, :1]
        pixel_densities = F.avg_pool2d(is_unmasked.float(), _SAMPLES_PER_PIXEL)[0].tolist()
        return ["".join(map(render_pixel, row)).rstrip() for row in pixel_densities]

    @property
    def _device_or_default(self) -> torch.device:
        return self.device or torch.get_default_device()

    @property
    def _follows_q_offset(self) -> bool:
        """Whether the mask contains a `prefix_lm` or a `global_window`."""
        return self._rules.windows is not None or len(self._global_windows) > 0

    def _get_rules(self, device: torch.device, q_offset: int | Tensor = 0) -> Rules:
        """Return the rules, shifted by `q_offset`. `device` is used only if the mask has no device."""
        rules = _make_window_rules(self._global_windows, device) if self._global_windows else self._rules
        return shift_windows(rules, q_offset)

    def _evaluate(self, q_idx: Tensor, kv_idx: Tensor, q_offset: int, rules: Rules | None = None) -> Tensor:
        """Return a bool `[B, H, len(q_idx), len(kv_idx)]` that is True for unmasked scores.

        `rules` are unshifted, and default to the mask's rules.
        """
        rules = self._get_rules(q_idx.device) if rules is None else rules
        is_unmasked = evaluate_rules(shift_windows(rules, q_offset), q_idx, kv_idx)
        if self.causal:
            is_unmasked = is_unmasked & (kv_idx <= q_idx[:, None] + q_offset)
        is_unmasked = repeat_heads(is_unmasked, self.shape.heads)
        return is_unmasked.expand(self.shape.batches, self.shape.heads, len(q_idx), len(kv_idx))

    def _resolve_seqlens(self, seqlen_q: int | None, seqlen_k: int | None) -> tuple[int, int]:
        """Validate the arguments of `to_dense`, and fill in their defaults."""
        for name, seqlen, mask_seqlen in (("Sq", seqlen_q, self.shape.queries), ("Sk", seqlen_k, self.shape.keys)):
            if seqlen is not None and normalize_count(name, seqlen) != mask_seqlen and mask_seqlen is not None:
                raise ValueError(f"{name} must equal the mask's length, {mask_seqlen}, got {seqlen}")
        seqlens = _infer_seqlens(
            self.shape.queries if seqlen_q is None else seqlen_q, self.shape.keys if seqlen_k is None else seqlen_k
        )
        if seqlens is None:
            raise ValueError("Sq must be provided, since this mask has no sequence length")
        return seqlens

    def _get_block_mask(
        self,
        seqlen_q: int,
        seqlen_k: int,
        device: torch.device,
        conservative: bool = False,
        q_offset: int | Tensor = 0,
    ) -> BlockMask:
        """Return the block mask for an attention call, and build it only if no cached one applies.

        See `build_block_mask` for `conservative`, and `shift_windows` for `q_offset`.
        """
        if isinstance(q_offset, Tensor):  # its values cannot be in a cache key without a device synchronization
            return self._build_block_mask(seqlen_q, seqlen_k, device, conservative, q_offset)
        forced_backend = get_forced_backend()
        prebuilt = self._prebuilt_block_mask
        if (
            prebuilt is not None
            and is_statically_true(q_offset == 0)
            and (prebuilt.seqlen_q is None or seqlen_q <= prebuilt.seqlen_q)
            and seqlen_k <= prebuilt.seqlen_k
            and can_reuse_block_mask(self._prebuilt_backend, forced_backend, device)
        ):
            return prebuilt
        is_cuda = device.type == "cuda"
        if torch.compiler.is_compiling() or (is_cuda and torch.cuda.is_current_stream_capturing()):
            # The metadata is computed only when the graph runs, so it must not be cached.
            return self._build_block_mask(seqlen_q, seqlen_k, device, conservative, q_offset)
        stream = torch.cuda.current_stream(device).cuda_stream if is_cuda else None
        is_inference = torch.is_inference_mode_enabled()
        cache_key = seqlen_q, seqlen_k, device, conservative, q_offset, forced_backend, stream, is_inference
        if (cache_entry := self._cache_entry) is not None:
            cached_key, block_mask = cache_entry
            if cached_key == cache_key and type(block_mask.block_metadata) is Tensor:  # a fake tensor has no data
                return block_mask
        block_mask = self._build_block_mask(seqlen_q, seqlen_k, device, conservative, q_offset)
        self._cache_entry = cache_key, block_mask
        return block_mask

    def _build_block_mask(
        self,
        seqlen_q: int,
        seqlen_k: int,
        device: torch.device,
        conservative: bool = False,
        q_offset: int | Tensor = 0,
    ) -> BlockMask:
        rules = self._get_rules(device, q_offset)
        return build_block_mask(
            rules, None if self._is_key_only else seqlen_q, seqlen_k, get_forced_backend(), conservative
        )


def _infer_seqlens(seqlen_q: int | None, seqlen_k: int | None) -> tuple[int, int] | None:
    """Return both lengths, where a missing one equals the other. Return None if both are missing."""
    if seqlen_q is None:
        return None if seqlen_k is None else (seqlen_k, seqlen_k)
    return seqlen_q, seqlen_q if seqlen_k is None else seqlen_k


def _make_window_rules(global_windows: _GlobalWindows, device: torch.device) -> Rules:
    """Convert each `(n_global, window)` to the window `(n_global, n_global, window, window)` on `device`."""
    # The tensor is computed on the device, since a CUDA graph cannot capture a copy from the host.
    is_start = torch.arange(4, device=device).view(1, 1, 1, 1, 4) < 2
    windows = [torch.where(is_start, n_global, window) for n_global, window in global_windows]
    return Rules(windows=torch.cat(windows, 2).int())


def _broadcast_shapes(first: Shape, second: Shape) -> Shape:
    """Return the shape of the intersection of two masks. One head count must divide the other."""

    def is_length_mismatch(first_seqlen: int | None, second_seqlen: int | None) -> bool:
        return first_seqlen is not None and second_seqlen is not None and first_seqlen != second_seqlen

    min_num_heads = min(first.heads, second.heads)
    max_num_heads = max(first.heads, second.heads)
    if (
        (first.batches != 1 and second.batches != 1 and first.batches != second.batches)
        or is_length_mismatch(first.queries, second.queries)
        or is_length_mismatch(first.keys, second.keys)
        or (min_num_heads != 0 and max_num_heads % min_num_heads != 0)
    ):
        raise ValueError(f"masks must have compatible shapes to be combined, got {first} and {second}")
    return Shape(
        batches=second.batches if first.batches == 1 else first.batches,
        heads=0 if min_num_heads == 0 else max_num_heads,
        queries=second.queries if first.queries is None else first.queries,
        keys=second.keys if first.keys is None else first.keys,
    )
