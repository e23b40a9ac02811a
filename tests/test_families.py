"""A small random model of each Hugging Face family, against the outputs of transformers."""

import csv

import pytest
import torch
from helpers import save_tiny_hf_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from analyze import evaluate, figures
from analyze.families import FAMILIES
from analyze.inside.massive_activations import has_additive_residual, has_linear_keys
from analyze.inside.stress import apply_sliding_window
from analyze.subject import load_subject
from analyze.trace import trace

NON_GPT2_FAMILIES = [family for family in FAMILIES if family != "gpt2"]
QK_NORM_FAMILIES = {"qwen3", "gemma3", "gemma3_text", "olmo2"}


def assert_trace_matches_transformers(source, input_ids):
    native_model = AutoModelForCausalLM.from_pretrained(
        source, attn_implementation="eager", dtype=torch.float32
    )
    with torch.no_grad():
        expected = native_model(input_ids, output_attentions=True, output_hidden_states=True)
    subject = load_subject(source)
    blocks = trace(subject, input_ids)
    assert_close(subject.logits(input_ids), expected.logits)
    assert_close([block.pattern for block in blocks], list(expected.attentions))
    assert_close([block.resid_in for block in blocks], list(expected.hidden_states[:-1]))
    assert has_additive_residual(blocks)
    return subject, blocks


@pytest.mark.parametrize("family", NON_GPT2_FAMILIES)
def test_trace_matches_transformers(tmp_path, family):
    source = save_tiny_hf_model(family, tmp_path)
    subject, blocks = assert_trace_matches_transformers(source, torch.randint(250, (1, 20)))
    assert has_linear_keys(subject, blocks) == (family not in QK_NORM_FAMILIES)


def test_pretrained_pythia_matches_transformers_with_separator_as_bos():
    input_ids = load_subject("EleutherAI/pythia-70m").tokens("The sale ends today.")
    subject, blocks = assert_trace_matches_transformers("EleutherAI/pythia-70m", input_ids)
    assert subject.decode([input_ids[0, 0]]) == "<|endoftext|>"
    assert has_linear_keys(subject, blocks)
    assert torch.equal(blocks[1].mlp_source, blocks[1].resid_in)  # attention and MLP are parallel


def test_sliding_window_matches_native_mistral(tmp_path):
    windowed = load_subject(save_tiny_hf_model("mistral", tmp_path / "a", sliding_window=4))
    subject = load_subject(save_tiny_hf_model("mistral", tmp_path / "b", sliding_window=None))
    input_ids = torch.randint(250, (1, 20))
    with apply_sliding_window(subject, 4, keep_bos=False):
        assert_close(subject.logits(input_ids), windowed.logits(input_ids))
    assert not torch.allclose(subject.logits(input_ids), windowed.logits(input_ids), atol=0.01)


@pytest.mark.parametrize("family", ["gpt_neox", "qwen3", "olmo2"])
def test_inapplicable_figures_are_skipped_with_reason(tmp_path, family, english):
    source = save_tiny_hf_model(family, tmp_path / "model")
    figures.main([source, f"--out_dir={tmp_path}/figures"])
    skipped = {"gpt_neox": set(), "qwen3": {5, 6, 7}, "olmo2": {4, 5, 6, 7}}[family]
    page = (tmp_path / "figures/index.html").read_text()
    assert {number for number in range(1, 13) if f">{number}. Skipped" in page} == skipped
    assert ("not a linear map" in page) == bool(skipped)

    flags = f"--dataset={english}", "--rows=2", "--block_size=32", f"--csv={tmp_path}/scores.csv"
    evaluate.main([source, *flags])
    scores = dict(csv.reader((tmp_path / "scores.csv").read_text().splitlines()))
    assert 0 < abs(float(scores["loss, W8A8 per token"]) - float(scores["val/loss"])) < 0.1
