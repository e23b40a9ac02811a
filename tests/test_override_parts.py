"""The arms that remove a part of the override, and the metrics that tell them apart."""

from dataclasses import replace

from common.errors import UserError

import pytest
import reference
import torch
from helpers import (
    BOS,
    load_last_weights,
    make_packed_batch,
    make_random_model,
    read_metrics,
    run_tiny,
)

import train
from analyze.metrics import collect_samples, has_non_bos_sink, summarize_samples
from analyze.subject import wrap_gpt
from analyze.trace import trace
from config.parse import parse_config


def test_frozen_vectors_are_standard_normal_and_never_change(tmp_path):
    initial, trained = (
        load_last_weights(run_tiny(tmp_path / str(n), f"--max_iters={n}", arm="override_frozen"))
        for n in (0, 5)
    )
    unchanged = [name for name in initial if torch.equal(initial[name], trained[name])]
    assert unchanged == ["h.0.bos_override", "h.1.bos_override"]
    assert torch.cat([trained[name] for name in unchanged]).std() == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("arm", ["override_first_block", "override_frozen"])
def test_branch_that_adds_override_variant_starts_at_parent_loss(tmp_path, arm):
    control = run_tiny(tmp_path / "control", arm="baseline_doc_mask")
    branch = run_tiny(tmp_path / "branch", f"--init_from={control}", "--max_iters=11", arm=arm)
    expected = read_metrics(control, "val/loss")[-1]
    assert read_metrics(branch, "val/loss")[0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("count", [-1, 13])
def test_override_blocks_beyond_model_is_rejected(count):
    with pytest.raises(UserError, match=f"override_blocks={count} must be from 0 to n_layer=12"):
        parse_config([f"--override_blocks={count}"])


@pytest.mark.parametrize(
    ("get_key", "expected"),
    [
        (lambda query: 0, 0),
        (lambda query: max(query - 1, 0), 0),
        (lambda query: min(query, 1) if query < 9 else 0, 0),
        (lambda query: min(query, 1), 1),
        (lambda query: min(query, 30), 1),
        (lambda query: min(query, 70), 0),  # too few queries follow it
    ],
    ids=["bos", "previous_token", "first_queries", "second_token", "later_token", "late_token"],
)
def test_non_bos_sink_needs_attention_from_many_distant_queries(get_key, expected):
    subject = wrap_gpt(make_random_model("baseline_doc_mask"))
    block = trace(subject, make_packed_batch(80, [0]))[0]
    pattern = torch.eye(80)[[get_key(query) for query in range(80)]][None, None]
    assert has_non_bos_sink(replace(block, find_pattern=lambda: pattern)).item() == expected


@pytest.mark.parametrize("arm", ["baseline_doc_mask", "bos_override", "bos_value_detach llama"])
def test_value_gradient_ratio_matches_reference(arm):
    model = make_random_model(arm).double()
    batch = make_packed_batch(40, [0, 7], [0], [0, 20, 30])
    weights = {name: p.detach().requires_grad_() for name, p in model.named_parameters()}
    activations = {}
    logits = [reference.compute_logits(weights, model.config, x, activations) for x in batch]
    loss = -torch.stack(logits)[:, :-1].log_softmax(-1).gather(2, batch[:, 1:, None]).sum()
    actual = summarize_samples(collect_samples(wrap_gpt(model), batch.split(2), True))
    for index, documents in activations.items():
        gradients = torch.autograd.grad(loss, [x["v"] for x in documents], retain_graph=True)
        norms, is_bos = torch.cat(gradients, 1).norm(dim=-1), batch.flatten() == BOS
        expected = norms[:, is_bos].mean() / norms[:, ~is_bos].mean()
        assert actual[f"grad/value_bos_ratio/L{index}"] == pytest.approx(expected.item())


def test_value_gradient_metric_leaves_training_unchanged(tmp_path, monkeypatch):
    measured = run_tiny(tmp_path / "measured", "--dropout=0.1")
    assert len(read_metrics(measured, "grad/value_bos_ratio")) == 3
    monkeypatch.setattr(train, "collect_samples", lambda *args, **_: collect_samples(*args))
    unmeasured = run_tiny(tmp_path / "unmeasured", "--dropout=0.1")
    torch.testing.assert_close(*map(load_last_weights, (measured, unmeasured)), rtol=0, atol=0)
