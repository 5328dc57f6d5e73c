"""`backburn check` passes correct results, fails injected faults, and validates its arguments and files."""

import json
import math
import os

import pytest
import torch

from backburn.attn.reference import batch as reference_batch
from backburn.attn.reference import host as reference_host
from backburn.cli.main import main
from backburn.precision import checks, implementations
from backburn.precision.case import CheckCase
from backburn.precision.patterns import PATTERN_SAMPLERS, sample_pattern
from backburn.precision.reference import compute_reference
from backburn.precision.tensor_file import load_tensors
from backburn.runtime.backends import BACKEND_NAMES
from tests.utils.environment import HALF_DTYPE, get_skip_reason
from tests.utils.inputs import make_output_gradient, make_qkv
from tests.utils.references.attention import attention_reference, compute_results

SMALL_CASE_ARGUMENTS = "--length 48 --heads 2 --head-size 16 --dtype float32"
ONES = torch.ones(1, 4, 2, 8)


@pytest.fixture
def run_check(capsys):
    """A function that runs the command, by default on the reference backend, and returns its JSON report."""

    def run_command(arguments, backends=("reference",)):
        try:
            main(["check", "--json", *arguments.split(), *(f"--backend={name}" for name in backends)])
            exit_code = 0
        except SystemExit as system_exit:
            exit_code = system_exit.code
        captured = capsys.readouterr()
        assert exit_code in (0, 1), captured.err
        report = json.loads(captured.out, parse_constant=pytest.fail)  # NaN and Infinity are not valid JSON
        assert report["passed"] == (exit_code == 0)
        return report

    return run_command


def get_failed_checks(report, implementation_name="backburn reference"):
    return {
        key
        for key, table in report["checks"].items()
        if implementation_name in table["rows"] and not table["rows"][implementation_name]["passed"]
    }


@pytest.mark.parametrize("pattern_name", [None, *PATTERN_SAMPLERS])
@pytest.mark.parametrize(("block_score_count", "num_heads"), [(100, 2), (2000, 4)])
def test_blockwise_reference_matches_test_reference(pattern_name, block_score_count, num_heads, monkeypatch):
    for name in ("_CPU_BLOCK_SCORE_COUNT", "_GPU_BLOCK_SCORE_COUNT"):
        monkeypatch.setattr(f"backburn.precision.reference.{name}", block_score_count)
    seqlen_q = 12
    seqlen_k = 12 if pattern_name else 9
    q, k, v = make_qkv(seqlen_q, seqlen_k, num_heads=num_heads, num_kv_heads=2, head_dim=4, dtype=torch.float64)
    d_out = make_output_gradient(q, k, v)
    pattern = sample_pattern(pattern_name, q, k) if pattern_name else None
    options = {"window": (7, 1), "scale": 0.4, "dropout_p": 0.3, "seed": 5}
    actual = compute_reference(CheckCase(q, k, v, d_out, pattern, **options), torch.float64)

    dense_mask = pattern.mask.to_dense(seqlen_q) if pattern else None
    expected = compute_results(lambda *qkv: attention_reference(*qkv, mask=dense_mask, **options), (q, k, v), d_out)
    del expected["lse"]
    torch.testing.assert_close(list(actual.values()), list(expected.values()))


@pytest.mark.parametrize(
    "arguments",
    [
        "--length 40 --keys 30 --key-heads 2 --head-size 8 --value-size 12 --causal --mask padding",
        "--length 40 --head-size 8 --dtype float16 --mask documents --window 9 -1 --scale -0.5 --dropout 0",
        "--length 1 --batch 1 --heads 1 --head-size 1 --dtype float32 --dropout 1",
    ],
)
def test_correct_results_pass(run_check, arguments):
    report = run_check(arguments)
    assert report["passed"], get_failed_checks(report)
    assert "SDPA math" in report["checks"]["rms_error"]["rows"]
    assert not get_failed_checks(report, "SDPA math")


def test_json_has_documented_keys(run_check):
    report = run_check(SMALL_CASE_ARGUMENTS)
    assert list(report) == ["passed", "machine", "problem", "checks", "not_run"]
    assert list(report["problem"]) == ["q", "k", "v", "dtype", "mask", "causal", "window", "scale", "dropout_p", "seed"]
    accuracy_keys = [key + suffix for suffix in ("", "_with_dropout") for key in ("largest_error", "rms_error", "bits")]
    assert list(report["checks"]) == [*accuracy_keys, "finite_difference", "drop_rate"]
    for table in report["checks"].values():
        assert list(table) == ["title", "allowed", "rows"]
        assert list(table["rows"]["backburn reference"]) == ["ours", "passed", "values"]


@pytest.mark.gpu
@pytest.mark.parametrize("arguments", ["", "--causal --length 300 --key-heads 2"])
def test_every_backend_passes_on_gpu(run_check, arguments):
    report = run_check(arguments, backends=())
    assert report["passed"], json.dumps(report["checks"])
    expected_rows = {f"backburn {name}" for name in BACKEND_NAMES if not get_skip_reason(name)}
    assert all(expected_rows <= set(table["rows"]) for table in report["checks"].values())


def test_backward_with_different_dropout_mask_fails(run_check, monkeypatch):
    correct_backward = reference_host.backward

    def run_backward_with_wrong_seed(tensors, gradients, args):
        correct_backward(tensors, gradients, args if args.seed is None else args._replace(seed=args.seed + 1))

    monkeypatch.setattr(reference_host, "backward", run_backward_with_wrong_seed)
    report = run_check("--length 64 --head-size 32")
    assert get_failed_checks(report) == {"largest_error_with_dropout", "rms_error_with_dropout", "finite_difference"}


def test_quantized_dropout_probability_fails(run_check, monkeypatch):
    compute_correct_mask = reference_batch.compute_attention_keep_mask

    def compute_mask_with_quantized_p(seed, dropout_p, *args, **kwargs):
        quantized_p = (math.floor(dropout_p * 16) + 1) / 16
        return compute_correct_mask(seed, quantized_p, *args, **kwargs)

    monkeypatch.setattr(reference_batch, "compute_attention_keep_mask", compute_mask_with_quantized_p)
    assert get_failed_checks(run_check(f"{SMALL_CASE_ARGUMENTS} --dropout 0")) == {"drop_rate"}


def flip_random_low_bits(dq):
    dq.view(torch.int32).bitwise_xor_(torch.randint_like(dq, 2, dtype=torch.int32))


def write_nan(dq):
    dq[0, 0, 0, 0] = torch.nan


@pytest.mark.parametrize(
    ("corrupt_dq", "expected_failures"),
    [(flip_random_low_bits, {"bits"}), (write_nan, {"largest_error", "rms_error", "finite_difference"})],
)
def test_nondeterministic_or_nan_gradient_fails(run_check, monkeypatch, corrupt_dq, expected_failures):
    correct_backward = reference_host.backward

    def run_corrupting_backward(tensors, gradients, args):
        correct_backward(tensors, gradients, args)
        corrupt_dq(gradients.q)

    monkeypatch.setattr(reference_host, "backward", run_corrupting_backward)
    assert get_failed_checks(run_check(f"{SMALL_CASE_ARGUMENTS} --dropout 0")) == expected_failures


def test_baseline_failure_is_reported_without_failing_the_command(monkeypatch, capsys):
    wrong_baseline = implementations.Implementation("wrong", lambda case: case.q + case.k + case.v, is_backburn=False)
    (math_baseline,) = (baseline for baseline in implementations.BASELINES if baseline.name == "SDPA math")
    monkeypatch.setattr(checks, "BASELINES", [wrong_baseline, math_baseline])
    monkeypatch.setattr(implementations, "_MAX_DENSE_SCORE_COUNT", 100)
    main(["check", *SMALL_CASE_ARGUMENTS.split(), "--backend", "reference"])
    *table_lines, skip_line, summary_line = capsys.readouterr().out.splitlines()
    assert [line.split()[-1] for line in table_lines if line.startswith(" wrong")] == ["over", "over", "ok"]
    assert [line.split()[-1] for line in table_lines if line.startswith(" backburn reference")] == ["ok"] * 8
    assert skip_line == "SDPA math was not run: it would hold 9,216 scores at once"
    assert summary_line.startswith("PASSED")


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_heads_first_file_with_mask(run_check, tmp_path, suffix):
    save_file = torch.save if suffix == ".pt" else pytest.importorskip("safetensors.torch").save_file
    q, k, v = (x.transpose(1, 2).contiguous() for x in make_qkv(20, 30, head_dim=8))
    path = tmp_path / f"x{suffix}"
    save_file({"q": q * 30, "k": k * 30, "v": v, "mask": torch.rand(2, 1, 20, 30) < 0.1}, path)
    report = run_check(f"{path} --heads-first")
    assert report["passed"], get_failed_checks(report)
    assert report["problem"]["k"] == [2, 30, 2, 8]
    assert report["problem"]["mask"] == "from the file"
    assert f"torch.{report['problem']['dtype']}" == str(HALF_DTYPE)


class CreatesDirectoryOnLoad:
    """Unpickling this object creates the directory `path`, which shows that the file's code ran."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("file_contents", "arguments", "message"),
    [
        ({"q": CreatesDirectoryOnLoad("created")}, "x.pt", "contain only tensors"),
        (b"text", "x.pt", "must come from torch.save"),
        ({"query": ONES}, "x.pt", "keys q, k, v or query, key, value, got ['query']"),
        ((ONES, ONES, ONES[0]), "x.pt", "v must be a 4-D floating-point tensor"),
        ((ONES, ONES, ONES.double()), "x.pt", "pass --dtype to convert it"),
        ((ONES, ONES, ONES * 1e6), "x.pt --dtype float16", "must be finite in torch.float16"),
        ((ONES, ONES, ONES), "x.pt --heads 2", "--heads cannot be combined with a file"),
        ({"q": ONES, "k": ONES, "v": ONES, "mask": ONES > 0}, "x.pt", "mask must have 1 head or q's 2 heads"),
        ({"q": ONES, "k": ONES, "v": ONES, "mask": ONES}, "x.pt", "mask must be a bool tensor, True where"),
        ({"q": ONES, "query": ONES, "k": ONES, "v": ONES}, "x.pt", "contains both q and query"),
        (None, "y.pt", "file that exists"),
        (None, "--heads-first", "--heads-first requires a file"),
        (None, "--length 0", "must be a positive integer"),
        (None, "--key-heads 3", "k's head count must divide q's"),
        (None, "--dropout 2", "must be from 0 to 1"),
        (None, "--keys 5 --mask documents", "requires equal query and key lengths"),
        (None, "--device tpu", "--device must be one of"),
        (None, "--dtype float32 --backend hopper", "backend 'hopper' does not support these arguments"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_arguments_exit_with_usage_error(file_contents, arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if isinstance(file_contents, bytes):
        (tmp_path / "x.pt").write_bytes(file_contents)
    else:
        torch.save(file_contents, tmp_path / "x.pt")
    with pytest.raises(SystemExit, match="2"):
        main(["check", *arguments.split()])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "created").exists()


Q, K, V = ONES, ONES[:, :3], ONES[:, :3, :, :4]


@pytest.mark.parametrize(
    ("file_name", "file_contents"),
    [
        ("x.pt", {"q": Q, "k": K, "v": V, "mask": None}),
        ("x.pt", {"q": Q, "k": K, "v": V, "step": 7, "out": ONES[0], 0: None}),
        ("x.pt", {"query": Q, "key": K, "value": V}),
        ("x.bin", {"q": Q, "k": K, "v": V}),
    ],
    ids=["none_mask", "extra_keys", "long_names", "bin_suffix"],
)
def test_file_variants_are_read(run_check, tmp_path, file_name, file_contents):
    torch.save(file_contents, tmp_path / file_name)
    case_info = run_check(f"{tmp_path / file_name} --dropout 0")["problem"]
    assert [case_info[name] for name in ("q", "k", "v", "mask")] == [[1, 4, 2, 8], [1, 3, 2, 8], [1, 3, 2, 4], None]


def test_unused_file_keys_are_reported(tmp_path, capsys):
    torch.save({"q": ONES, "k": ONES, "v": ONES, "attn_mask": ONES > 0, "causal": True}, tmp_path / "x.pt")
    main(["check", str(tmp_path / "x.pt"), "--json", "--backend=reference"])
    assert "not used: ['attn_mask', 'causal']" in capsys.readouterr().err


@pytest.mark.parametrize("file_format", ["zip", "legacy", "safetensors"])
def test_truncated_file_error_names_the_cause(tmp_path, file_format):
    tensors = {name: ONES.clone() for name in "qkv"}
    path = tmp_path / ("x.safetensors" if file_format == "safetensors" else "x.pt")
    if file_format == "safetensors":
        pytest.importorskip("safetensors.torch").save_file(tensors, path)
    else:
        torch.save(tensors, path, _use_new_zipfile_serialization=file_format == "zip")
    data = path.read_bytes()
    for byte_count in range(0, len(data), 7):
        path.write_bytes(data[:byte_count])
        with pytest.raises(ValueError, match="is truncated or corrupt"):
            load_tensors(path)
