"""Write docs/architectures.md from the report of `optimize_model` for each causal LM in transformers."""

import re

import transformers as hf

import backburn as bb
from tests.utils.causal_lms import MODEL_TYPES, build_causal_lm
from tests.utils.environment import ROOT

# The heading of each column, and its pattern in the report.
COLUMNS = {
    "Attention": "attention",
    "Norms": "norm",
    "Residual add": "residual add",
    "QK-norm": "QK-norm",
    "RoPE": "RoPE",
    "MLP": "MLP",
    "Experts": "experts",
    "Loss": "loss",
}
INTRODUCTION = """# Architectures

What [`bb.optimize_model`](optimize.md) converts in each causal LM of transformers {version}. A mark means that a
module runs the pattern on backburn's kernels. An empty cell means that the model has no such pattern, or keeps its own
code for it. The last column gives the reason if it keeps its own attention or loss.

Each row comes from the architecture's default config with reduced sizes, so a checkpoint with other options can differ.
Print the report to see your model's result. `make test-all` compares the loss and every gradient of these models with
the stock model's, and `python -m tests.utils.scripts.list_architectures` regenerates this page.
"""


def format_row(cells):
    return f"| {' | '.join(cells)} |"


def describe_model(model_type):
    report = bb.optimize_model(build_causal_lm(model_type))
    marks = ["✓" if pattern in report.replaced else "" for pattern in COLUMNS.values()]
    matches = [re.fullmatch(r"it keeps its own (attention|loss), since (.*)", reason) for reason in report.left]
    notes = [f"{match[1].capitalize()}: {match[2]}." for match in matches if match]
    return [f"`{model_type}`", *marks, " ".join(notes)]


def main():
    rows = [describe_model(model_type) for model_type in MODEL_TYPES]
    totals = [str(sum(bool(row[index]) for row in rows)) for index in range(1, len(COLUMNS) + 1)]
    header = [["`model_type`", *COLUMNS, "Left"], ["---"] * (len(COLUMNS) + 2), [f"All {len(rows)}", *totals, ""]]
    lines = [INTRODUCTION.format(version=hf.__version__), *map(format_row, header + rows)]
    (ROOT / "docs/architectures.md").write_text("\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    main()
