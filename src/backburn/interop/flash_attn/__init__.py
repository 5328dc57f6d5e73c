"""The attention functions of flash-attn 2, and four helper functions of `flash_attn.bert_padding`."""

from backburn.interop.flash_attn.bert_padding import index_first_axis, index_put_first_axis, pad_input, unpad_input
from backburn.interop.flash_attn.kv_cache import flash_attn_with_kvcache
from backburn.interop.flash_attn.training import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "index_first_axis",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
]
