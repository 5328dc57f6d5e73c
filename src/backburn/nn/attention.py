"""A drop-in for `torch.nn.MultiheadAttention` that runs backburn's attention kernels."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.attn.args import AttentionOptions
from backburn.attn.interface import attention
from backburn.attn.qkv_packed import qkv_packed_attention
from backburn.masks.constructors import from_dense
from backburn.runtime.validation import FLOAT_DTYPES, validate_tensor


class MultiheadAttention(torch.nn.MultiheadAttention):
    """A drop-in for `torch.nn.MultiheadAttention`. Call it with `need_weights=False`, as PyTorch's layers do.

    Fused attention never materializes the attention weights, so a call with `need_weights=True` falls back to PyTorch.

    Pickled modules refer to `backburn.nn.attention.MultiheadAttention`, so that path must keep resolving.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            embed_dim, num_heads, dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim, batch_first, device, dtype
        )
        self.register_forward_pre_hook(_stay_in_use)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Compute attention as PyTorch's module does, except that `is_causal` does not require an `attn_mask`."""
        is_nested = query.is_nested or key.is_nested or value.is_nested
        if is_causal and attn_mask is None and not is_nested and (need_weights or self._extra_key_count):
            sequence_dim = -2 if self.batch_first else 0
            attn_mask = _make_causal_mask(
                query.shape[sequence_dim], key.shape[sequence_dim], query.device, key_padding_mask
            )
        if not need_weights and not is_nested:
            return self._forward_dense(query, key, value, key_padding_mask, attn_mask, is_causal), None
        is_unmasked = key_padding_mask is None and attn_mask is None and not self._extra_key_count
        if not need_weights and is_unmasked and query is key is value and query.layout == torch.strided:
            return self._forward_nested(query, is_causal), None
        return super().forward(
            query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
        )

    @property
    def _extra_key_count(self) -> int:
        """The number of keys that `add_bias_kv` and `add_zero_attn` append to each sequence."""
        return int(self.bias_k is not None) + int(self.add_zero_attn)

    @property
    def _dropout_p(self) -> float:
        return self.dropout if self.training else 0.0

    def _forward_dense(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None,
        attn_mask: Tensor | None,
        is_causal: bool,
    ) -> Tensor:
        self._validate_inputs(query, key, value)
        is_unbatched = query.dim() == 2
        # Identical inputs stay identical, so that they can share one projection GEMM.
        q_input = self._convert_to_batch_first(query)
        k_input = q_input if key is query else self._convert_to_batch_first(key)
        v_input = k_input if value is key else self._convert_to_batch_first(value)
        options = self._convert_masks(key_padding_mask, attn_mask, is_causal, q_input, k_input, is_unbatched)
        options["dropout_p"] = self._dropout_p

        if not (self._qkv_same_embed_dim and k_input is v_input) or self._extra_key_count:
            q = self._project_input(q_input, "q").squeeze(2)
            k = self._append_extra_keys(self._project_input(k_input, "k").squeeze(2), self.bias_k)
            v = self._append_extra_keys(self._project_input(v_input, "v").squeeze(2), self.bias_v)
            out = attention(q, k, v, **options)
        elif q_input is k_input:
            out = qkv_packed_attention(None, self._project_input(q_input, "qkv"), **options)
        else:
            q = self._project_input(q_input, "q").squeeze(2)
            out = qkv_packed_attention(q, self._project_input(k_input, "kv"), **options)

        if is_unbatched:
            out = out.squeeze(0)
        elif not self.batch_first:
            out = out.transpose(0, 1)
        return self._project_output(out)

    def _forward_nested(self, x: Tensor, is_causal: bool) -> Tensor:
        """Compute self-attention on a nested tensor, to which `TransformerEncoder` converts a batch in inference."""
        sequences = x.unbind()
        seqlens = [len(sequence) for sequence in sequences]
        cu_seqlens = torch.tensor([0, *itertools.accumulate(seqlens)])
        qkv = self._project_input(torch.cat(sequences), "qkv")
        out = qkv_packed_attention(None, qkv, (cu_seqlens, None), causal=is_causal, dropout_p=self._dropout_p)
        return torch.nested.as_nested_tensor(list(self._project_output(out).split(seqlens)))

    def _validate_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        for name, x, size in (("query", query, self.embed_dim), ("key", key, self.kdim), ("value", value, self.vdim)):
            if x.dim() not in (2, 3) or x.dim() != query.dim() or x.shape[-1] != size:
                raise ValueError(
                    f"{name} must have {size} features in its last dimension, and query, key and value must be all 2-D "
                    f"or all 3-D, got shape {tuple(x.shape)}"
                )

    def _convert_to_batch_first(self, x: Tensor) -> Tensor:
        if x.dim() == 2:
            return x[None]
        return x if self.batch_first else x.transpose(0, 1).contiguous()

    def _project_input(self, x: Tensor, projections: str) -> Tensor:
        """Apply `projections`, a substring of "qkv", in one GEMM. Return `[..., len(projections), heads, head_dim]`."""
        weight: Tensor = self.in_proj_weight
        bias: Tensor | None = self.in_proj_bias
        if projections != "qkv":
            first_row = "qkv".index(projections) * self.embed_dim
            rows = slice(first_row, first_row + len(projections) * self.embed_dim)
            weight = getattr(self, f"{projections}_proj_weight") if weight is None else weight[rows]
            bias = None if bias is None else bias[rows]
        return F.linear(x, weight, bias).unflatten(-1, (len(projections), self.num_heads, self.head_dim))

    def _project_output(self, out: Tensor) -> Tensor:
        return F.linear(out.flatten(-2).contiguous(), self.out_proj.weight, self.out_proj.bias)

    def _append_extra_keys(self, x: Tensor, learned_row: Tensor | None) -> Tensor:
        """Append `learned_row` for `add_bias_kv`, and a row of zeros for `add_zero_attn`, to the keys or values `x`."""
        if learned_row is not None:
            learned_rows = learned_row.to(x.dtype).view(1, 1, *x.shape[2:]).expand(x.shape[0], -1, -1, -1)
            x = torch.cat([x, learned_rows], 1)
        return F.pad(x, (0, 0, 0, 0, 0, 1)) if self.add_zero_attn else x

    def _convert_masks(
        self,
        key_padding_mask: Tensor | None,
        attn_mask: Tensor | None,
        is_causal: bool,
        q_input: Tensor,
        k_input: Tensor,
        is_unbatched: bool,
    ) -> AttentionOptions:
        """Convert the masks to options of `attention`. In both, True masks a key and a float is added to its score."""
        batch_size, seqlen_q, _ = q_input.shape
        seqlen_k = k_input.shape[1]
        has_causal_hint = is_causal and attn_mask is not None
        dense_masks = []
        if key_padding_mask is not None:
            padding_shape = (seqlen_k,) if is_unbatched else (batch_size, seqlen_k)
            _validate_mask("key_padding_mask", key_padding_mask, [padding_shape])
            dense_masks.append(key_padding_mask.view(batch_size, 1, 1, seqlen_k))
        if attn_mask is not None and is_causal and key_padding_mask is None:
            # PyTorch applies the hint instead of the mask, whose sizes may therefore be those of the maximum length.
            _validate_mask_dtype("attn_mask", attn_mask)
            if attn_mask.dim() not in (2, 3):
                raise ValueError(f"attn_mask must have 2 or 3 dimensions, got shape {tuple(attn_mask.shape)}")
        elif attn_mask is not None:
            # With `key_padding_mask`, PyTorch applies the mask instead of the hint.
            is_causal = False
            allowed_shapes = [(seqlen_q, seqlen_k), (batch_size * self.num_heads, seqlen_q, seqlen_k)]
            _validate_mask("attn_mask", attn_mask, allowed_shapes)
            if attn_mask.dim() == 2:
                dense_masks.append(attn_mask[None, None])
            else:
                dense_masks.append(attn_mask.unflatten(0, (batch_size, self.num_heads)))

        mask = bias = None
        for dense_mask in dense_masks:
            if self._extra_key_count:
                dense_mask = F.pad(dense_mask, (0, self._extra_key_count))
            is_bool = dense_mask.dtype == torch.bool
            if not is_bool:
                bias = dense_mask if bias is None else bias + dense_mask
            # PyTorch's layers convert padding and causal masks to floats, but the kernels skip tiles only for a mask.
            if is_bool or dense_mask.shape[2] == 1 or has_causal_hint:
                bitmask = from_dense(~dense_mask if is_bool else dense_mask != -torch.inf)
                mask = bitmask if mask is None else mask & bitmask
        return {"causal": is_causal, "q_offset": 0, "mask": mask, "bias": bias}


def _stay_in_use(*_: object) -> None:
    """Do nothing. The presence of a hook disables `TransformerEncoderLayer`'s fast path, which bypasses `forward`.

    Pickled modules refer to `backburn.nn.attention._stay_in_use`, so that path must keep resolving.
    """


def _make_causal_mask(seqlen_q: int, seqlen_k: int, device: torch.device, key_padding_mask: Tensor | None) -> Tensor:
    """Return a causal `attn_mask` with the dtype of `key_padding_mask`, since PyTorch deprecates mixed mask dtypes."""
    dtype = torch.bool if key_padding_mask is None else key_padding_mask.dtype
    masked_value = -torch.inf if dtype.is_floating_point else True
    return torch.full((seqlen_q, seqlen_k), masked_value, dtype=dtype, device=device).triu_(1)


def _validate_mask_dtype(name: str, mask: Tensor) -> None:
    validate_tensor(name, mask, (torch.bool, *FLOAT_DTYPES), "a bool or floating-point tensor")


def _validate_mask(name: str, mask: Tensor, allowed_shapes: list[tuple[int, ...]]) -> None:
    _validate_mask_dtype(name, mask)
    if not any(mask.dim() == len(shape) and mask.shape == shape for shape in allowed_shapes):
        raise ValueError(f"{name} must have shape {' or '.join(map(str, allowed_shapes))}, got {tuple(mask.shape)}")
