"""Edits to a fork: the examples in docs/extending.md, and incomplete ones that are rejected."""

import json
import math
import re
import shutil

import pytest
from helpers import (
    RELEASED,
    ROOT,
    TINY,
    Fork,
    load_last_weights,
    read_metrics,
    run_tiny,
    save_tiny_hf_model,
)

DOCUMENTATION = (ROOT / "docs/extending.md").read_text()
TRAIN = ["train.py", *TINY, "--n_embd=16"]  # as the released runs were trained


@pytest.fixture
def fork(tmp_path):
    return Fork(tmp_path)


def apply_examples(fork):
    for name, diff in re.findall(r"```diff\n# (\S+)\n(.*?)```", DOCUMENTATION, re.S):
        for hunk in diff.split("...\n"):
            lines = hunk.splitlines(keepends=True)
            old = "".join(line[1:] for line in lines if not line.startswith("+"))
            (fork.directory / name).touch()
            fork.edit(name, old, "".join(line[1:] for line in lines if not line.startswith("-")))


def test_documented_mechanism_metric_and_family_work(fork):
    apply_examples(fork)
    shutil.copytree(RELEASED / "0.1.0" / "baseline", fork.directory / "out/control")
    fork.run(*TRAIN, "value_residual", "--val_sampling=leading", "--out_dir=out/new")
    record = read_metrics(fork.directory / "out/new")[-1]
    weights = load_last_weights(fork.directory / "out/new")
    assert weights["h.0.attn.mix"] == 0.5 != weights["h.1.attn.mix"]  # block 0 mixes v with itself
    assert record["mlp/active"] == min(record["mlp/active/L0"], record["mlp/active/L1"])

    fork.run("-m", "analyze.report", "out", "--metrics=val/loss,mlp/active")
    table = (fork.directory / "out/report/summary_paired.tex").read_text()
    assert r"value\_residual & baseline\_doc\_mask & 1" in table
    assert "active neurons" in (fork.directory / "out/report/index.html").read_text()
    assert "train value_residual" in fork.run("-m", "tools.sweep", "--print_commands")

    fork.run("-m", "tools.export", "out/new", "--out_dir=hf")  # which checks its own logits
    assert json.loads((fork.directory / "hf/config.json").read_text())["gpt"]["value_residual"]
    gemma = save_tiny_hf_model("gemma", fork.directory / "gemma")
    assert "skipping figure" not in fork.run("-m", "analyze.figures", gemma, "--figures=7")


def test_documented_override_variant_is_calibrated_and_plotted(fork):
    apply_examples(fork)
    control = run_tiny(fork.directory / "out/control", "--n_embd=16", arm="baseline_doc_mask")
    flags = "--override_even", "--max_iters=11", "--out_dir=out/even"
    fork.run("train.py", f"--init_from={control}", *flags)
    branch = fork.directory / "out/even"
    expected = read_metrics(control, "val/loss")[-1]
    assert read_metrics(branch, "val/loss")[0] == pytest.approx(expected, abs=1e-6)
    assert [x for x in load_last_weights(branch) if "override" in x] == ["h.0.bos_override"]
    fork.run("-m", "analyze.report", "out", "--metrics=val/loss")
    assert "In even they lie in" in (fork.directory / "out/report/index.html").read_text()


def test_documented_sigmoid_attention_trains_and_is_measured(fork):
    apply_examples(fork)
    fork.run(*TRAIN, "baseline_doc_mask", "--sigmoid_attention", "--out_dir=run")
    records = [read_metrics(fork.directory / "run", key) for key in ("attn/bos", "val/loss")]
    assert records[0][0] == pytest.approx(1 / (1 + math.exp(5)), rel=0.01)  # the logits are near 0
    assert records[1][-1] < records[1][0]


def test_documented_intervention_removes_massive_activation():
    exec(re.search(r"```python\n(.*?)```", DOCUMENTATION, re.S)[1], names := {})
    assert names["before"]["resid/max_bos/L2"] == pytest.approx(2476.2, abs=0.1)
    assert names["after"]["resid/max_bos/L2"] < 1000


def test_resume_accepts_changed_code_only_if_model_output_is_unchanged(fork):
    command = *TRAIN, "bos_override", "--out_dir=run"
    source = (fork.directory / "model.py").read_text()
    fork.run(*command, "--max_iters=5")
    fork.edit("model.py", "# the experiment", "# a comment")
    assert "the code has changed since step 5" in fork.run(*command, "--max_iters=7")
    first, second = json.loads((fork.directory / "run/config.json").read_text())["code"]
    assert (fork.directory / "run" / first["model_source"] / "model.py").read_text() == source
    assert second["from_step"] == 5 and second["model_source"] != first["model_source"]
    assert "The code changed while" in fork.run("-m", "analyze.report", "run", "--metrics=val/loss")

    fork.edit("model.py", "x = x + self.mlp(", "x = x + 1.01 * self.mlp(")
    assert "no longer computes what it did" in fork.run(*command, status=1)
    assert read_metrics(fork.directory / "run", "iter")[-1] == 7


@pytest.mark.parametrize(
    ("file", "anchor", "added", "flags", "message"),
    [
        (
            "model.py",
            "        self.mlp = MLP(config)\n",
            "        self.gain = nn.Parameter(torch.ones(3))\n",
            [],
            "h.0.gain declares no initialization",
        ),
        (
            "attention.py",
            "    if slot is None:\n        dense = None if mask.causal else mask.dense\n",
            "        return (q @ k.mT).sigmoid().tril() @ v\n",
            ["--kernel=bands"],
            "the bands kernel, which this run would train on, and sdpa",
        ),
        (
            "model.py",
            "            x = torch.where(is_bos, self.bos_override, x)  # the experiment\n",
            "        return x, None\n",
            [],
            "Block.forward must return the residual stream alone",
        ),
        (
            "model.py",
            '(B, T, vocab_size)."""\n',
            "        return 2 * F.linear(self.hidden(idx, mask), self.head)\n",
            [],
            "GPT.forward does more than multiply",
        ),
    ],
    ids=["bare_parameter", "one_kernel", "block_returns_tuple", "forward_only"],
)
def test_train_rejects_incomplete_edit(fork, file, anchor, added, flags, message):
    fork.edit(file, anchor, anchor + added)
    assert message in fork.run(*TRAIN, *flags, status=1)


def test_export_includes_edit_without_config_field(fork):
    fork.edit("model.py", "x = x + self.mlp(", "x = x + 3 * self.mlp(")
    fork.run(*TRAIN, "baseline_doc_mask", "--out_dir=run")
    fork.run("-m", "tools.export", "run", "--out_dir=hf")
    assert "3 * self.mlp" in (fork.directory / "hf/model.py").read_text()
    assert "auto_map" in json.loads((fork.directory / "hf/config.json").read_text())


def test_sample_and_export_reject_kv_cache_mismatch(fork):
    line = "            k, v = cache.extend(k, v)\n"
    fork.edit("model.py", line, f"{line}        v = v + 3 * qkv[:, -1:, 2].transpose(1, 2)\n")
    fork.run(*TRAIN, "--out_dir=run")
    for command in (["sample.py", "--out_dir=run"], ["-m", "tools.export", "run"]):
        assert "other outputs from its KV cache" in fork.run(*command, status=1)
