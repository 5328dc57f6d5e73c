"""`bb.nn.to_fp8`: the selection of layers, the converted `Conv1D`, and the report."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

import backburn as bb
from tests.fp8.helpers import DELAYED, FACTORY_KWARGS, RECIPES, each_recipe, make_batch, run_passes, train
from tests.utils.attention_checks import assert_same_bits
from tests.utils.environment import DEVICE
from tests.utils.inputs import randn
from tests.utils.references.fp8 import E4M3, assert_gemm_close, round_to_fp8

OUTPUT_EMBEDDING = "it is the output embedding"
ADAPTER = "it is part of an adapter"
ROUTER = "it is a router"
SMALL = "it has fewer than 128 input or output features"
DECODER_OPTIONS = {"vocab_size": 160, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
DECODER_OPTIONS |= {"num_attention_heads": 2, "num_key_value_heads": 2}
each_copy_method = pytest.mark.parametrize(
    "copy_module", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))], ids=["deepcopy", "pickle"]
)


def build_llama(**options):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER_OPTIONS, **options))


def build_gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=160, n_embd=128, n_head=2, n_layer=1, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def build_conv1d(recipe, out_features=128):
    torch.manual_seed(0)
    layer = Conv1D(out_features, 128).to(**FACTORY_KWARGS)
    nn.init.normal_(layer.bias)
    assert bb.nn.to_fp8(layer, recipe).converted == [""]
    return layer


def build_torch_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 128, bias=False)).to(**FACTORY_KWARGS)


@each_recipe
def test_state_dicts_load_between_converted_and_unconverted_models(recipe):
    converted = build_torch_model()
    unconverted = build_torch_model()
    bb.nn.to_fp8(converted, recipe)
    expected = train(converted, [0])
    converted.load_state_dict(unconverted.state_dict())
    assert_same_bits(train(converted, [0]), expected)
    assert not unconverted.load_state_dict(converted.state_dict(), strict=recipe is not DELAYED).missing_keys
    assert_same_bits(unconverted.state_dict(), converted.state_dict())


def test_to_fp8_converts_in_place_and_reports():
    shared = nn.Linear(8, 8)
    hook_calls = []
    shared.register_forward_hook(lambda *_: hook_calls.append(1))
    module = nn.ModuleDict({"a": shared, "b": shared, "attention": nn.MultiheadAttention(8, 2)})
    module["float64"] = nn.Linear(8, 8).double()
    module["head"] = nn.Sequential(nn.Linear(8, 8))
    parameters = list(module.parameters())
    with pytest.raises(ValueError, match="'tail', which matches no linear layer"):
        bb.nn.to_fp8(module, skip=["head", "tail"])
    report = bb.nn.to_fp8(module, RECIPES["row"], skip="head", include="*")
    assert (report.converted, list(report.skipped)) == (["a"], ["attention.out_proj", "float64", "head.0"])
    assert str(report).startswith("1 of 4 linear layers")
    assert type(module.b) is bb.nn.Linear
    assert module.b.recipe == RECIPES["row"]
    assert module.b(torch.ones(8)).shape == (8,)
    assert hook_calls == [1]
    assert all(a is b for a, b in zip(module.parameters(), parameters, strict=True))
    assert bb.nn.to_fp8(module, skip=lambda name, layer: layer.in_features > 8, include="*").converted == ["head.0"]


@pytest.mark.parametrize("is_tied", [False, True])
def test_output_embedding_is_excluded(is_tied):
    model = build_llama(tie_word_embeddings=is_tied)
    report = bb.nn.to_fp8(model)
    assert (len(report.converted), report.skipped) == (14, {"lm_head": OUTPUT_EMBEDDING})
    assert type(model.lm_head) is nn.Linear


@pytest.mark.parametrize("evidence", ["method", "tie", "name", "shape", None])
def test_output_embedding_is_detected_in_any_model(evidence):
    name = "lm_head" if evidence == "name" else "projection"
    model = nn.ModuleDict({"embedding": nn.Embedding(160 if evidence == "shape" else 128, 128)})
    model["hidden"] = nn.Linear(128, 160)
    model[name] = nn.Linear(128, model.embedding.num_embeddings)
    if evidence == "method":
        model.get_output_embeddings = lambda: model[name]
    if evidence == "tie":
        model[name].weight = model.embedding.weight
    assert bb.nn.to_fp8(nn.Sequential(model)).skipped == ({f"0.{name}": OUTPUT_EMBEDDING} if evidence else {})


def test_small_layers_are_excluded():
    model = nn.Sequential(nn.Linear(127, 128), nn.Linear(128, 128), nn.Linear(128, 127), Conv1D(128, 127))
    assert bb.nn.to_fp8(model).skipped == dict.fromkeys(["0", "2", "3"], SMALL)


def test_routers_are_excluded_but_not_mlp_gates():
    class TopKRouter(nn.Sequential):
        pass

    def build_mlp():
        return nn.ModuleDict({name: nn.Linear(128, 128) for name in ("gate", "up", "down")})

    model = nn.ModuleDict(
        {"mlp": build_mlp(), "router": nn.Linear(128, 128), "selector": TopKRouter(nn.Linear(128, 128))}
    )
    model["moe"] = nn.ModuleDict({"gate": nn.Linear(128, 128), "experts": nn.ModuleList([build_mlp()])})
    assert bb.nn.to_fp8(model).skipped == dict.fromkeys(["router", "selector.0", "moe.gate"], ROUTER)


def test_adapters_are_excluded_by_name():
    model = nn.ModuleDict({name: nn.Linear(128, 128) for name in ("base", "lora_A", "adapter")})
    assert bb.nn.to_fp8(model).skipped == dict.fromkeys(["lora_A", "adapter"], ADAPTER)


@pytest.mark.parametrize("rank", [8, 128])
def test_peft_adapter_file_has_no_fp8_state(rank):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=rank, target_modules=["q_proj", "lm_head"], modules_to_save=["down_proj"])
    model = peft.get_peft_model(build_llama(), config)
    expected_keys = list(peft.get_peft_model_state_dict(model))
    report = bb.nn.to_fp8(model, DELAYED)
    assert list(peft.get_peft_model_state_dict(model)) == expected_keys
    assert "base_model.model.model.layers.0.self_attn.q_proj.base_layer" in report.converted
    assert report.skipped.pop("base_model.model.lm_head.base_layer") == OUTPUT_EMBEDDING
    assert list(report.skipped.values()) == [ADAPTER] * 10


@pytest.mark.parametrize(
    "include", ["lm_head", ["lm_*"], lambda name, layer: layer.out_features == 160], ids=["str", "list", "function"]
)
def test_include_overrides_only_default_exclusions(include):
    model = nn.ModuleDict({"body": nn.Linear(128, 128), "small": nn.Linear(8, 8), "lm_head": nn.Linear(128, 160)})
    assert bb.nn.to_fp8(copy.deepcopy(model), include=include).converted == ["body", "lm_head"]
    assert bb.nn.to_fp8(copy.deepcopy(model), skip="lm_head", include=include).converted == ["body"]
    assert bb.nn.to_fp8(model.double(), include=include).skipped["lm_head"] == "its weight is torch.float64"


@pytest.mark.parametrize(
    ("include", "error", "message"),
    [("head", ValueError, "include has 'head', which matches no"), (True, TypeError, "include must be name patterns")],
)
def test_invalid_include_raises_before_conversion(include, error, message):
    model = build_torch_model()
    with pytest.raises(error, match=message):
        bb.nn.to_fp8(model, include=include)
    assert type(model[0]) is nn.Linear


@each_copy_method
def test_scale_state_of_excluded_layers_loads_strictly(copy_module):
    source = build_llama(head_dim=16)
    bb.nn.to_fp8(source, DELAYED, include="*")
    for buffer in source.buffers():
        buffer.uniform_(1, 2)
    state_dict = source.state_dict()
    model = build_llama(head_dim=16)
    assert set(bb.nn.to_fp8(model, DELAYED).skipped.values()) == {OUTPUT_EMBEDDING, SMALL}
    model = copy_module(model)
    model.load_state_dict(state_dict, strict=True)
    assert_same_bits(model.state_dict(), state_dict)
    assert "lm_head.fp8_scale" in state_dict.keys() - model.state_dict().keys()
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"lm_head.other"'):
        model.load_state_dict(state_dict | {"lm_head.other": torch.ones(1)})

    bb.nn.to_fp8(model, DELAYED, include="*")
    model.load_state_dict(state_dict, strict=True)
    assert_same_bits(state_dict, model.state_dict())


@each_recipe
def test_conv1d_matches_linear_with_transposed_weight(layer_backend, recipe):
    layer = build_conv1d(recipe, out_features=200)
    linear = bb.nn.Linear(128, 200, recipe=recipe, **FACTORY_KWARGS)
    linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
    optimizer = torch.optim.SGD([*layer.parameters(), *linear.parameters()], 0.0)
    for _ in range(2):
        x, dy = randn(2, 9, 128), randn(2, 9, 200)
        actual = run_passes(layer, x, dy)
        assert_same_bits(run_passes(linear, x, dy), actual | {"weight": actual["weight"].T})
        optimizer.step()
    assert_same_bits(dict(linear.named_buffers()), dict(layer.named_buffers()))


def test_conv1d_constructor_and_reset_parameters():
    layer = type(build_conv1d(None))(200, 128, recipe=DELAYED).to(**FACTORY_KWARGS)
    layer.fp8_scale.fill_(1)
    nn.init.ones_(layer.bias)
    layer.reset_parameters()
    assert not layer.fp8_scale.any()
    x = randn(16, 128)
    assert_gemm_close(layer(x), *(round_to_fp8(matrix, E4M3, "tensor") for matrix in (x, layer.weight.T)))
    assert repr(layer).startswith("Conv1D(nf=200, nx=128, recipe=DelayedScaling(")


def test_conv1d_counts_as_converted_but_not_as_torch_linear():
    layer = build_conv1d(DELAYED)
    assert isinstance(layer, Conv1D)
    assert not isinstance(layer, nn.Linear)
    report = bb.nn.to_fp8(layer)
    assert report.skipped[""].startswith("it is FP8 already")
    assert report.fp8_fraction == 1


@each_recipe
def test_conv1d_cached_weights_match_uncached(recipe):
    layer, reference = build_conv1d(recipe), build_conv1d(recipe)
    train(reference, [0])
    with bb.nn.cached_fp8_weights(layer):
        assert layer._cached_weight
        train(layer, [0])
        assert_same_bits(run_passes(layer, *make_batch(1)), run_passes(reference, *make_batch(1)))


@each_copy_method
def test_conv1d_copy_trains_independently(copy_module):
    layer = build_conv1d(DELAYED)
    train(layer, [0])
    assert layer.fp8_scale.all()
    assert_same_bits(train(copy_module(layer), [1, 2]), train(layer, [1, 2]))


def test_conv1d_compiles_without_graph_breaks():
    torch.compiler.reset()
    layer = build_conv1d(DELAYED)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same_bits(train(layer, range(2), compiled), train(build_conv1d(DELAYED), range(2)))


def test_gpt2_conversion_keeps_state_dict_and_function():
    model, reference = build_gpt2().to(DEVICE), build_gpt2().to(DEVICE)
    report = bb.nn.to_fp8(model, skip=lambda name, layer: layer.in_features > 128)
    assert (len(report.converted), list(report.skipped)) == (3, ["transformer.h.0.mlp.c_proj", "lm_head"])
    assert list(model.state_dict()) == list(reference.state_dict())
    assert_same_bits(model.state_dict(), reference.state_dict())
    input_ids = torch.randint(160, (2, 16), device=DEVICE)
    actual, expected = model(input_ids).logits, reference(input_ids).logits
    assert 0 < (actual - expected).norm() < 0.1 * expected.norm()


def test_peft_merges_into_converted_conv1d():
    peft = pytest.importorskip("peft")

    def merge_adapter(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["attn.c_proj"], fan_in_fan_out=True, init_lora_weights=False)
        return peft.get_peft_model(model, config).merge_and_unload().state_dict()

    model = build_gpt2()
    assert "transformer.h.0.attn.c_proj" in bb.nn.to_fp8(model).converted
    assert_same_bits(merge_adapter(model), merge_adapter(build_gpt2()))


def test_report_has_mixtral_parameter_fraction_and_large_weights():
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig())
    report = bb.nn.to_fp8(model)
    assert report.fp8_fraction == 32 * 2 * 4096 * (4096 + 1024) / model.num_parameters()
    assert "model.layers.31.mlp.experts.down_proj" in report.large_weights
    assert str(report).splitlines() == [
        "128 of 129 linear layers turned to FP8; 2.9% of the parameters are in FP8 layers",
        f"  not lm_head: {OUTPUT_EMBEDDING}",
        "Large weights that are not in FP8:",
        "  model.layers.*.mlp.experts.gate_up_proj (32): 64.4%",
        "  model.layers.*.mlp.experts.down_proj (32): 32.2%",
    ]


def test_report_counts_tied_and_previously_converted_parameters_once():
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(3)), nn.LazyLinear(128))
    model[1].weight = model[0].weight
    report = bb.nn.to_fp8(model, skip="2")
    assert (report.fp8_fraction, report.large_weights) == (0.5, {"2.weight": 0.5})
    assert bb.nn.to_fp8(model).fp8_fraction == 1
    assert bb.nn.to_fp8(nn.GELU()).fp8_fraction == 0
