"""The metrics, findings and figures, against published and independently computed values."""

import json
import re

from common import hub
from common.errors import UserError

import pytest
import reference
import torch
from helpers import ARMS, make_packed_batch, make_random_model, run_tiny
from scipy import stats
from torch.testing import assert_close

from analyze import figures
from analyze.inside.massive_activations import (
    compute_bos_key_components,
    compute_rotation_to_first_axis,
    normalize_block_input,
)
from analyze.metrics import sink_metrics
from analyze.output import style
from analyze.subject import load_subject, wrap_gpt


@pytest.fixture(scope="module")
def gpt2_trace():
    return figures.trace_prompt(load_subject("gpt2"), figures.Options())


@pytest.mark.parametrize("arm", ARMS)
def test_metrics_match_their_definitions(arm):
    model = make_random_model(arm).double()
    batch = make_packed_batch(80, [0, 2, 4, 6, 9, 70], range(0, 80, 3), [0])
    traces = [{} for _ in batch]  # per sequence: block index -> each document's activations
    for sequence, trace in zip(batch, traces, strict=True):
        reference.compute_logits(model.state_dict(), model.config, sequence, trace)
    actual = sink_metrics(wrap_gpt(model), batch.split(2))
    for i in range(2):
        docs = [doc for trace in traces for doc in trace[i]]
        bos = torch.stack([doc["x"][0] for doc in docs])
        non_bos = torch.cat([doc["x"][1:] for doc in docs])
        patterns = [doc["pattern"][:, 1:] for doc in docs]
        residuals = [torch.cat([doc["x"] for doc in trace[i]]) for trace in traces]
        sink_weights = [
            torch.cat([doc["pattern"][..., 0] for doc in trace[i]], 1)[:, :64] for trace in traces
        ]
        value_norms = [
            torch.cat([doc["v"][:, positions] for doc in docs], 1).norm(dim=-1).mean()
            for positions in (slice(1), slice(1, None))
        ]
        kurtoses = [((x - x.mean()) ** 4).mean() / x.var(correction=0) ** 2 for x in residuals]
        expected = {
            "resid/max_bos": bos.abs().max(),
            "resid/max_other": non_bos.abs().max(),
            "resid/spike_bos": max(x.abs().max() / x.abs().median() for x in bos),
            "resid/spike_other": max(x.abs().max() / x.abs().median() for x in non_bos),
            "mlp/max_bos": max(doc["mlp"][0].abs().max() for doc in docs),
            "mlp/neuron_max_bos": max(doc["neurons"][0].abs().max() for doc in docs),
            "resid/norm_bos": bos.norm(dim=1).mean(),
            "resid/norm_other": non_bos.norm(dim=1).mean(),
            "resid/kurtosis": sum(kurtoses) / 3,
            "attn/bos": torch.cat([p[..., 0] for p in patterns], 1).mean(),
            "attn/sink_rate": (torch.stack(sink_weights).mean(-1) > 0.3).double().mean(),
            "attn/value_ratio": value_norms[0] / value_norms[1],
            "mlp/w_out_norm_max": model.h[i].mlp.c_proj.weight.square().sum(1).sqrt().max(),
        }
        weights = [torch.cat([p, (1 - p.sum(-1, True)).clamp(min=0)], -1) for p in patterns]
        entropies = [torch.tensor(stats.entropy(w, axis=-1)) for w in weights]
        expected["attn/entropy"] = torch.cat(entropies, 1).mean()
        if model.config.slot != "none":
            expected["attn/slot"] = 1 - torch.cat([p.sum(-1) for p in patterns], 1).mean()
        for key, value in expected.items():
            assert actual[f"{key}/L{i}"] == pytest.approx(value.item()), key
    for key, aggregate in {
        "attn/bos": lambda a, b: (a + b) / 2,
        "attn/value_ratio": min,
        "resid/kurtosis": max,
    }.items():
        assert actual[key] == pytest.approx(aggregate(actual[f"{key}/L0"], actual[f"{key}/L1"]))
    assert not any(module._forward_hooks for module in model.modules())


def test_gpt2_matches_reference_values(gpt2_trace):
    dim_447 = [62.3, 152.1, 2476.2, 2664, 2816, 2916.9, 2977.8, 3014.8, 3038.3, 3051.3, 3055.4, 406]
    max_non_bos = [29.3, 27.4, 28.8, 33.1, 42.2, 46.6, 54.1, 64.6, 79.1, 97.3, 166.7, 280.5]
    attn_bos = [0.289, 0.392, 0.315, 0.564, 0.581, 0.760, 0.717, 0.833, 0.774, 0.860, 0.862, 0.711]
    w_out = [20.15, 25.44, 37.67, 40.48, 30.90, 25.83, 23.41, 24.86, 23.23, 22.01, 26.42, 31.47]
    actual = [block.resid_out[0, 0, 447].item() for block in gpt2_trace.blocks]
    assert actual == pytest.approx(dim_447, abs=0.06)
    assert gpt2_trace.get_metric_by_block("resid/max_other") == pytest.approx(max_non_bos, abs=0.06)
    assert gpt2_trace.get_metric_by_block("attn/bos") == pytest.approx(attn_bos, abs=6e-4)
    assert gpt2_trace.get_metric_by_block("mlp/w_out_norm_max") == pytest.approx(w_out, abs=6e-3)
    summary = gpt2_trace.build_summary()
    assert (summary["massive_dims"], summary["creator_block"]) == ([447, 138], 2)
    assert summary["prompt_loss"] == pytest.approx(2.91172, abs=1e-4)
    assert summary["alignment/queries_positive"] == pytest.approx(1246 / 1248)
    assert summary["alignment/keys_negative"] == pytest.approx(0.962, abs=6e-4)
    assert summary["alignment/query_cosine"] == pytest.approx(0.41, abs=6e-3)


def test_bos_key_components_match_values_saved_by_blog_author(gpt2_trace):
    subject, block = gpt2_trace.subject, gpt2_trace.blocks[7]
    components = list(compute_bos_key_components(subject, block, 0, gpt2_trace.massive).values())
    norms = [norm[0].item() for norm, _ in components[:3]]
    assert norms == pytest.approx([4.665101, 4.394004, 2.709284], abs=1e-4)
    expected_logits = [5.074090, 0.929986, -0.580103, -0.384348, -4.160346]
    assert components[0][1][:5].tolist() == pytest.approx(expected_logits, abs=1e-4)


def test_normalized_block_input_matches_blog_post(gpt2_trace):
    normalized = normalize_block_input(gpt2_trace.subject, gpt2_trace.blocks[4])
    assert normalized[0, 0, 447] == pytest.approx(26.6, abs=0.06)


def test_intervention_changes_attention_as_in_blog_post(gpt2_trace):
    up, down, control, _ = (gpt2_trace.intervention.attention[4:] > 0).float().mean((0, 2, 3))
    assert up > 0.995 and down < 0.005 and 0.2 < control < 0.8


def test_rotation_maps_direction_to_first_axis():
    for direction in torch.randn(6, 9):
        rotation = compute_rotation_to_first_axis(direction)
        assert_close(rotation @ direction, direction.norm() * torch.eye(9)[0])
        assert_close(rotation @ rotation.T, torch.eye(9))


def test_figures_writes_all_groups_for_alternative_arm(tmp_path):
    figures.main([str(run_tiny(tmp_path / "run", arm="kv_bias")), f"--out_dir={tmp_path}"])
    png_paths = list(tmp_path.glob("*.png"))
    assert {int(path.name[:2]) for path in png_paths} == set(range(1, 13))
    page = (tmp_path / "index.html").read_text()
    assert page.count("data:image/png") == len(png_paths) == len(list(tmp_path.glob("*.pdf")))
    assert "http" not in re.sub('base64,[^"]*', "", page)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert f"takes {summary['attn/slot']:.1%}" in page and not summary["massive_by_threshold"]

    (tmp_path / "unrelated.png").touch()
    figures.main([str(tmp_path / "run"), f"--out_dir={tmp_path}", "--figures=9", "--dim=5"])
    file_names = {path.name for path in tmp_path.glob("*.p*")}
    assert file_names == {"09_growth.png", "09_growth.pdf", "unrelated.png"}
    assert "Dimension 5 peaks" in (tmp_path / "index.html").read_text()


def test_figures_draws_two_models_with_shared_axis_limits(tmp_path, monkeypatch):
    arms = "baseline", "bos_override"
    runs = [run_tiny(tmp_path / arm, "--n_layer=6", arm=arm) for arm in arms]
    args = [*map(str, runs), f"--out_dir={tmp_path}", "--figures=2,9"]
    saved_figures, save_figure = {}, style.save_figure

    def record_figure(figure, stem):
        saved_figures[stem.name] = figure
        save_figure(figure, stem)

    monkeypatch.setattr(style, "save_figure", record_figure)
    figures.main([*args, "--width=6.5"])
    left, right = (column.subfigs[0].axes for column in saved_figures["02_norm"].subfigs)
    assert len(left) == 4 and [ax.get_title() for ax in left] == [ax.get_title() for ax in right]
    assert left[0].get_ylim() == right[0].get_ylim() and right[0].get_yscale() == "log"
    assert saved_figures["09_growth"].get_figwidth() == 6.5
    assert set(json.loads((tmp_path / "summary.json").read_text())) == set(arms)

    figures.main([*args, "--blocks=1,5"])
    assert {ax.get_title() for ax in saved_figures["02_norm"].axes} == {"block 1", "block 5"}
    for flag, message in (("--blocks=6", "from 0 to 5"), ("--rows=3", "requires --dataset")):
        with pytest.raises(UserError, match=message):
            figures.main([*args, flag])


def test_figures_escapes_prompt(tmp_path):
    flags = "--prompt=<script>$x^$ {{7*7}}", "--figures=9", f"--out_dir={tmp_path}"
    figures.main(["distilbert/distilgpt2", *flags])
    assert "&lt;script&gt;$x^$ {{7*7}}" in (tmp_path / "index.html").read_text()


def test_unsupported_and_gated_models_raise_user_error(tmp_path, monkeypatch):
    assert hub.fetch_model_file("gpt2", "model.safetensors.index.json") is None
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UserError, match="family 'bert'; supported: gpt2, gpt_neox, llama"):
        load_subject(str(tmp_path))

    import huggingface_hub

    class MockGatedRepoError(huggingface_hub.errors.GatedRepoError):
        def __init__(self):
            pass

    def raise_gated_error(*_):
        raise MockGatedRepoError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_gated_error)
    with pytest.raises(UserError, match="is gated: accept its terms"):
        hub.fetch_model_file("someone/gated", "config.json")
