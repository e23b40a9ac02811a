"""The stress tests and the outlier table, against torch's quantizers and direct computation."""

import csv
import itertools
import json

from common.errors import UserError

import pytest
import torch
from helpers import BOS, make_packed_batch, make_random_model, run_tiny
from scipy import stats
from torch.testing import assert_close

from analyze import evaluate, figures, report
from analyze.inside import massive_activations, quantization, stress
from analyze.inside.measure import measure_model
from analyze.subject import load_subject, wrap_gpt
from analyze.trace import trace


def compute_stress_scores(subject, **options):
    """Return the column that analyze.evaluate prints for `subject`, under every condition."""
    score_model = evaluate.make_stress_scorer(evaluate.Options(**options), names=[])
    return score_model(source=None, subject=subject).column


def fake_quantize_int8(x, abs_max):
    zero_points = torch.zeros(len(x), dtype=torch.int)
    return torch.fake_quantize_per_channel_affine(x, abs_max / 127, zero_points, 0, -127, 127)


def fake_quantize_affine(x, bits):
    """Quantize each row of `x` to `bits` bits, with torch's observer and fake quantization."""
    quant_max = 2**bits - 1
    observer = torch.ao.quantization.PerChannelMinMaxObserver(quant_min=0, quant_max=quant_max)
    observer(x)
    scales, zero_points = observer.calculate_qparams()
    return torch.fake_quantize_per_channel_affine(x, scales, zero_points.int(), 0, 0, quant_max)


def fake_quantize_fp8(x):
    scale = x.abs().max() / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


@pytest.mark.parametrize("per_channel", [True, False])
def test_quantize_int8_matches_torch(per_channel):
    x = torch.randn(5, 40) * torch.arange(1, 6)[:, None]
    abs_max = x.abs().amax(1) if per_channel else x.abs().max().expand(5)
    assert_close(quantization.quantize_int8(x, abs_max[:, None]), fake_quantize_int8(x, abs_max))


def test_sliding_window_keeps_bos_of_each_document():
    subject, input_ids = wrap_gpt(make_random_model("softmax1")), make_packed_batch(20, [0, 10])
    with stress.apply_sliding_window(subject, 3, keep_bos=True):
        attention_weights = trace(subject, input_ids)[0].pattern[0, 0, 18]
    assert attention_weights.nonzero().flatten().tolist() == [10, 16, 17, 18]


def test_gpt2_needs_massive_activations_but_not_their_variation(english):
    gpt2 = load_subject("gpt2")
    scores = compute_stress_scores(gpt2, dataset=english, rows=2, block_size=64)
    clean_loss = scores["val/loss"]
    assert scores["loss, massive zeroed"] > clean_loss + 0.05
    assert scores["massive activations per sequence"] > 10
    assert scores["loss, massive set to mean"] == pytest.approx(clean_loss, abs=1e-3)
    assert scores["loss, window of 16, BOS evicted"] > scores["loss, window of 16, BOS kept"] + 0.5
    assert 0 < abs(scores["loss, W8A8 per token"] - clean_loss) < 0.1
    assert scores["loss, W3"] > scores["loss, W4"] + 0.1
    tokens = gpt2.tokens(figures.DEFAULT_PROMPT)
    loss = massive_activations.compute_sequence_losses(gpt2.logits(tokens), tokens)
    assert loss.item() == pytest.approx(2.91172, abs=1e-4)  # every condition restored the model


def test_evaluate_reproduces_logged_val_loss(tmp_path, capsys):
    run = run_tiny(tmp_path / "run", arm="sink_logit")
    logged_loss = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["val/loss"]
    evaluate.main([str(run), "--rows=9", f"--csv={tmp_path}/table.csv"])
    table = dict(line.rsplit(",", 1) for line in (tmp_path / "table.csv").read_text().splitlines())
    assert float(table["val/loss"]) == pytest.approx(logged_loss, abs=1e-5)
    assert "attn/slot" in capsys.readouterr().out


@pytest.mark.parametrize("scale", ["static", "sequence", "token"])
@pytest.mark.parametrize("exact_bos", [False, True])
def test_w8a8_layer_matches_torch(scale, exact_bos):
    subject = wrap_gpt(make_random_model("baseline_doc_mask").requires_grad_(False))
    batch = make_packed_batch(20, [0, 9], [0])
    layer, captured = subject.blocks[1].mlp.c_proj, {}
    ranges = quantization.calibrate_input_ranges(subject, [make_packed_batch(20, [0])])
    layer.register_forward_hook(lambda _, args, y: captured.update(x=args[0], y=y))
    options = {"scale": ranges if scale == "static" else scale, "exact_bos": exact_bos}
    with torch.no_grad(), stress.quantize_w8a8(subject, **options):
        subject.hidden(batch)

    weight = fake_quantize_int8(layer.weight, layer.weight.abs().amax(1))
    for sequence, x, y in zip(batch, captured["x"], captured["y"], strict=True):
        is_exact = (sequence == BOS) & exact_bos
        abs_max = {
            "static": ranges[layer],
            "sequence": x[~is_exact].abs().max(),
            "token": x.abs().amax(1),
        }[scale]
        expected = fake_quantize_int8(x, abs_max.expand(20)) @ weight.T + layer.bias
        assert_close(y, torch.where(is_exact[:, None], layer(x), expected))


def test_sweep_stress_scores_are_pooled_paired_and_reported(tmp_path):
    flags = "--rows=2", f"--csv={tmp_path}/table.csv"
    degradations = {"bos_override": [], "baseline_doc_mask": []}
    for arm, seed in itertools.product(degradations, (1, 2)):
        run = run_tiny(tmp_path / f"sweep/{arm}{seed}", f"--seed={seed}", arm=arm)
        scores = compute_stress_scores(load_subject(str(run)), dataset="toy", rows=2)
        degradations[arm].append(scores["loss, window of 24, BOS evicted"] - scores["val/loss"])
    evaluate.main([str(tmp_path / "sweep"), *flags])
    rows = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    (row,) = [x for x in rows if x["group"] == "bos_override" and "evicted" in x["key"]]
    interval = stats.ttest_rel(*degradations.values()).confidence_interval()
    assert float(row["difference"]) + float(row["difference_ci95"]) == pytest.approx(interval.high)

    run = tmp_path / "sweep/bos_override2"
    evaluate.main([str(run), "--checkpoints", f"--picture={tmp_path}/curves.png", *flags])
    assert (tmp_path / "curves.pdf").exists()
    assert len((tmp_path / "table.csv").read_text().splitlines()) == 3
    report.main([str(tmp_path / "sweep"), "--metrics=val/loss", f"--out_dir={tmp_path}/report"])
    assert "BOS evicted" in (tmp_path / "report/stress_paired.tex").read_text()
    assert all((tmp_path / f"report/stress_{x}.pdf").exists() for x in ("curves", "positions"))


@pytest.mark.parametrize("condition", ["W4", "W4, BOS exact", "W3", "FP8"])
@torch.no_grad()
def test_weight_quantized_layer_matches_torch(condition):
    subject, input_ids = wrap_gpt(make_random_model("baseline llama")), make_packed_batch(20, [0])
    layer, captured = subject.blocks[1].mlp.c_proj, {}  # 88 inputs: a full and a partial group
    layer.register_forward_hook(lambda _, args, y: captured.update(x=args[0][0], y=y[0]))
    with stress.CONDITIONS[condition](subject, None):
        subject.hidden(input_ids)
    if condition == "FP8":
        expected = fake_quantize_fp8(captured["x"]) @ fake_quantize_fp8(layer.weight).T
    else:
        bits = int(condition[1])
        groups = [fake_quantize_affine(x.contiguous(), bits) for x in layer.weight.split(64, dim=1)]
        expected = captured["x"] @ torch.cat(groups, dim=1).T
    if "exact" in condition:
        expected[0] = layer.weight @ captured["x"][0]
    assert_close(captured["y"], expected + layer.bias)


def test_kv_cache_is_quantized_per_token_and_head():
    subject, input_ids = wrap_gpt(make_random_model("baseline llama")), make_packed_batch(20, [0])
    exact = trace(subject, input_ids)[0]
    with stress.CONDITIONS["KV4"](subject, None):
        quantized = trace(subject, input_ids)[0]
    for actual, original in ((quantized.k, exact.k), (quantized.v, exact.v)):
        assert_close(actual, fake_quantize_affine(original.reshape(-1, 16), 4).view_as(original))


def test_conditions_are_selected_by_name_prefix():
    assert stress.select_conditions("w4, kv") == ["W4", "W4, BOS exact", "KV4"]
    with pytest.raises(UserError, match="no condition's name begins with 'w5'"):
        stress.select_conditions("W5")


def test_outliers_are_ranked_relative_to_block_median():
    subject = wrap_gpt(make_random_model("baseline_doc_mask", n_layer=3).requires_grad_(False))
    batch = make_packed_batch(21, [0], [0]).clamp(min=1)
    batch[0, 7] = batch[1, 12] = 0
    perturbation = 200.0 * (batch[:, :-1, None] == 0) * (torch.arange(32) == 9)
    subject.blocks[1].register_forward_hook(lambda _, __, x: x + perturbation)
    subject.blocks[2].register_forward_hook(lambda _, __, x: 1000 * (x - perturbation))
    outlier = measure_model(subject, stress.StressInputs([batch], [], 4), []).outliers[0]
    assert (outlier.token, outlier.dim, outlier.count) == ("'0 '", 9, 2)
    assert (outlier.block, outlier.blocks) == (1, "1")
    assert outlier.position in (7, 12) and outlier.peak == pytest.approx(200, abs=20)


def test_evaluate_falls_back_to_bfloat16_and_rejects_insufficient_memory(
    tmp_path, monkeypatch, capsys
):
    run = str(run_tiny(tmp_path))
    parameter_count = sum(p.numel() for p in load_subject(run).model.parameters())
    monkeypatch.setattr("engine.memory.get_system_memory_bytes", lambda: 3 * parameter_count)
    evaluate.main([run, "--rows=2"])
    output = capsys.readouterr().out
    assert "using bfloat16, since" in output and "from toy in bfloat16" in output
    with pytest.raises(UserError, match="set --dtype=bfloat16"):
        evaluate.main([run, "--dtype=float32"])
    monkeypatch.setattr("engine.memory.get_system_memory_bytes", lambda: parameter_count)
    with pytest.raises(UserError, match="use a larger machine"):
        evaluate.main([run])
    with pytest.raises(UserError, match="rows='1000000000000'"):
        evaluate.main([run, "--rows=1000000000000"])
