"""Importing this package registers "backburn" as an attention and an experts implementation of transformers.

Attention uses two registries. `mask.create_mask` runs once in each forward pass and returns a `ModelMask` instead of a
dense mask. `attention.compute_attention` runs in each layer and converts that to the arguments of `bb.attention`.
"""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from backburn.interop.transformers.attention import compute_attention
from backburn.interop.transformers.experts import compute_experts, prove_experts_after
from backburn.interop.transformers.mask import create_mask
from backburn.interop.transformers.packing_detection import install_packing_detection
from backburn.interop.transformers.positions import register_hooks_after
from backburn.interop.transformers.replay import register_replay_rules

NAME = "backburn"

AttentionInterface.register(NAME, compute_attention)
AttentionMaskInterface.register(NAME, create_mask)
ExpertsInterface.register(NAME, compute_experts)
register_hooks_after("post_init", NAME)
register_hooks_after("set_attn_implementation", NAME)
prove_experts_after("post_init", NAME)
prove_experts_after("set_experts_implementation", NAME)
install_packing_detection(NAME)
register_replay_rules()
