"""Calculate the traffic and the step time of Qwen3-8B on 8 and 64 H100s. Nothing here is measured on several GPUs.

    python benchmarks/scaling.py

`tests/parallel/test_traffic.py` compares the formulas with the collectives of a small model. Each returns the mean
number of bytes that a rank sends in one step, if the collectives are rings.
"""

import json
from pathlib import Path
from typing import NamedTuple

ITEMSIZE = 2  # of weights and activations
GPUS_PER_NODE = 8
NVLINK_BYTES_PER_SECOND = 450e9  # in each direction
NETWORK_BYTES_PER_SECOND = 50e9  # a DGX H100 has one 400 Gb/s adapter for each GPU


class Model(NamedTuple):
    """A decoder with untied embeddings and no biases."""

    layer_count: int
    hidden_size: int
    intermediate_size: int
    kv_size: int  # KV heads times the head dimension
    vocabulary_size: int

    @property
    def layer_weight_count(self) -> int:
        return self.hidden_size * (2 * self.hidden_size + 2 * self.kv_size + 3 * self.intermediate_size)

    @property
    def embedding_weight_count(self) -> int:
        return self.vocabulary_size * self.hidden_size

    @property
    def parameter_count(self) -> int:
        layer_parameter_count = self.layer_weight_count + 2 * self.hidden_size
        return self.layer_count * layer_parameter_count + 2 * self.embedding_weight_count + self.hidden_size

    def count_token_flops(self, seqlen: int) -> int:
        """Causal attention has seven GEMMs over half of the scores."""
        layer_flops = 6 * self.layer_weight_count + 7 * seqlen * self.hidden_size
        return self.layer_count * layer_flops + 6 * self.embedding_weight_count


def count_ring_bytes(byte_count: float, rank_count: int) -> float:
    """For an all-gather or a reduce-scatter of a tensor of `byte_count`. An all-reduce is one of each."""
    return byte_count * (rank_count - 1) / rank_count


def count_ddp_bytes(model: Model, rank_count: int) -> float:
    return 2 * count_ring_bytes(model.parameter_count * ITEMSIZE, rank_count)


def count_fsdp_bytes(model: Model, rank_count: int, gathers_in_fp8: bool = False, tensor_size: int = 1) -> float:
    """The layers are gathered in both passes, and the other parameters once. Gradients are reduced in float32."""
    weight_count = model.layer_count * model.layer_weight_count / tensor_size
    norm_count = model.layer_count * 2 * model.hidden_size
    root_count = model.embedding_weight_count * (1 + 1 / tensor_size) + model.hidden_size
    layer_bytes = weight_count * ITEMSIZE + norm_count * ITEMSIZE
    if gathers_in_fp8:  # each layer also all-reduces four float32 amaxes
        layer_bytes = weight_count + norm_count * ITEMSIZE + model.layer_count * 2 * 4 * 4
    gradient_bytes = 4 * (weight_count + norm_count + root_count)
    return count_ring_bytes(2 * layer_bytes + root_count * ITEMSIZE + gradient_bytes, rank_count)


def count_tensor_parallel_bytes(model: Model, rank_count: int, token_count: int) -> float:
    """Each layer all-reduces four activations. The head all-reduces its input gradient and five float64 statistics."""
    token_bytes = (4 * model.layer_count + 1) * model.hidden_size * ITEMSIZE + 5 * 8
    return 2 * count_ring_bytes(token_count * token_bytes, rank_count)


def count_context_parallel_bytes(model: Model, rank_count: int, token_count: int) -> float:
    """Keys and values are sent in both passes, and their gradients once. Causality saves a quarter of them."""
    shard_bytes = token_count / rank_count * 2 * model.kv_size * ITEMSIZE
    return model.layer_count * 3 * (rank_count - 1) * shard_bytes * 3 / 4


QWEN3_8B = Model(layer_count=36, hidden_size=4096, intermediate_size=12288, kv_size=1024, vocabulary_size=151936)
MEASURED_NAME = "Qwen3-8B (8 layers) 2x6144"
MEASURED_MODEL = QWEN3_8B._replace(layer_count=8)
SEQLEN = 6144
TOKENS_PER_GPU = 2 * SEQLEN


def estimate_compute_seconds(suite: str) -> float:
    """Scale the measured step to all layers, in proportion to the FLOPs."""
    results = json.loads((Path(__file__).parent / "h100.json").read_text())["results"]
    (result,) = (x for x in results if (x["suite"], x["name"]) == (suite, MEASURED_NAME))
    flop_ratio = QWEN3_8B.count_token_flops(SEQLEN) / MEASURED_MODEL.count_token_flops(SEQLEN)
    return result["timings"]["backburn"]["microseconds"] / 1e6 * flop_ratio


def list_transfers(scheme: str, gpu_count: int) -> list[tuple[float, float]]:
    """Return the bytes and the bandwidth of each kind of transfer. Tensor and context parallelism span one node."""
    node_token_count = GPUS_PER_NODE * TOKENS_PER_GPU
    if "tensor" in scheme:
        fsdp_bytes = count_fsdp_bytes(QWEN3_8B, gpu_count // GPUS_PER_NODE, tensor_size=GPUS_PER_NODE)
        tensor_bytes = count_tensor_parallel_bytes(QWEN3_8B, GPUS_PER_NODE, node_token_count)
        return [(fsdp_bytes, NETWORK_BYTES_PER_SECOND), (tensor_bytes, NVLINK_BYTES_PER_SECOND)]
    # Rings over whole nodes leave each node through all of its adapters.
    bandwidth = NVLINK_BYTES_PER_SECOND if gpu_count == GPUS_PER_NODE else GPUS_PER_NODE * NETWORK_BYTES_PER_SECOND
    transfers = [(count_fsdp_bytes(QWEN3_8B, gpu_count, gathers_in_fp8="all-gather" in scheme), bandwidth)]
    if "context" in scheme:
        context_bytes = count_context_parallel_bytes(QWEN3_8B, GPUS_PER_NODE, node_token_count)
        transfers.append((context_bytes, NVLINK_BYTES_PER_SECOND))
    return transfers


def format_table() -> str:
    suites_by_scheme = {
        "FSDP2": "steps",
        "FSDP2, FP8": "steps-fp8-head",
        "FSDP2, FP8 with its all-gather": "steps-fp8-head",
        "FSDP2, context parallelism over 8": "steps",
        "FSDP2, tensor parallelism over 8": "steps",
    }
    lines = ["| Scheme | GPUs | GB sent by a GPU | Computation, ms | Transfers, ms | Calculated step, ms |"]
    lines.append("| --- " * 6 + "|")
    for scheme, suite in suites_by_scheme.items():
        compute_ms = 1e3 * estimate_compute_seconds(suite)
        for gpu_count in 8, 64:
            transfers = list_transfers(scheme, gpu_count)
            gigabytes = sum(byte_count for byte_count, _ in transfers) / 1e9
            durations_ms = [1e3 * byte_count / bandwidth for byte_count, bandwidth in transfers]
            exposed_ms = durations_ms[-1] if "tensor" in scheme else 0  # the next GEMM waits for each all-reduce
            bounds = compute_ms + exposed_ms, compute_ms + sum(durations_ms)
            step = " to ".join(dict.fromkeys(f"{bound:,.0f}" for bound in bounds))
            cells = scheme, str(gpu_count), f"{gigabytes:.0f}", f"{compute_ms:,.0f}", f"{sum(durations_ms):.0f}", step
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(format_table())
