"""Grafts, as loaded by transformers and by this project's commands."""

import csv
import json
import pickle
from pathlib import Path

from common.errors import UserError

import pytest
import torch
import transformers
from helpers import make_packed_batch, make_random_model, read_metrics, run_tiny, save_tiny_hf_model
from safetensors.torch import load_file, save_file
from scipy import stats
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import sample
import train
from analyze import evaluate, figures
from analyze.families import FAMILIES
from analyze.subject import install_override, load_subject
from data.corpus import open_corpus
from data.evaluation_set import load_evaluation_set
from data.tokenizer import GPT2
from runs.model_loading import load_model
from runs.model_source import resolve_model_source
from tools import export
from tools.graft import __main__ as graft
from tools.graft import compare, pruning
from tools.graft.calibration_data import load_data_splits
from tools.graft.effects import Effects, Scores, read_effects
from tools.hf import hf_graft
from tools.hf.model_directory import export_model

DISTILGPT2 = "distilbert/distilgpt2"  # it has GPT-2's massive activation and half its blocks
TEXT = "The sale ends today. You won't want to miss it!"


def load_hf_model(source, **options):
    model = AutoModelForCausalLM.from_pretrained(
        source, trust_remote_code=True, dtype=torch.float32, **options
    )
    return model.requires_grad_(False)


def run_graft(source, output_directory, *flags):
    graft.main([str(source), f"--out_dir={output_directory}", "--rows=2", "--block_size=8", *flags])
    return output_directory


def compute_log_probs(model, input_ids):
    return model(input_ids).logits.log_softmax(-1)


def compute_loss(model, input_ids):
    return model(input_ids, labels=input_ids).loss.item()


@pytest.fixture(scope="module")
def graft_directory(tmp_path_factory, english):
    flags = f"--dataset={english}", "--rows=4", "--block_size=32", "--budget=0.01"
    directory = tmp_path_factory.mktemp("graft")
    return run_graft(DISTILGPT2, directory, *flags, "--conditions=W8A8 per tensor,W4")


@pytest.fixture(scope="module")
def grafted(graft_directory):
    return load_hf_model(graft_directory, attn_implementation="eager")


@pytest.fixture
def input_ids():
    return torch.tensor([[GPT2.bos, *GPT2.encode(TEXT).tolist()]])


def test_graft_removes_massive_activation_and_preserves_loss(graft_directory, grafted, input_ids):
    tokenizer = AutoTokenizer.from_pretrained(graft_directory, trust_remote_code=True)
    assert tokenizer.encode(TEXT) == GPT2.encode(TEXT).tolist()  # it adds no BOS
    native = load_hf_model(DISTILGPT2)
    before, after = (
        model(input_ids, labels=input_ids, output_hidden_states=True) for model in (native, grafted)
    )
    max_before, max_after = (
        torch.cat(output.hidden_states[1:-1])[:, 0].abs().max().item() for output in (before, after)
    )
    assert max_before > 1000 and max_after < 28
    assert after.loss.item() == pytest.approx(before.loss.item(), abs=0.05)

    effects = json.loads((graft_directory / "graft.json").read_text())
    assert effects["before"]["metrics"]["resid/max_bos"] == pytest.approx(max_before, rel=1e-4)
    for neuron in effects["deleted"]:
        assert not grafted.transformer.h[neuron["block"]].mlp.c_proj.weight[neuron["index"]].any()
    native.load_state_dict(grafted.state_dict(), strict=False)  # pruned, without the override
    assert effects["deleted"] and compute_loss(native, input_ids) > before.loss + 0.1


def test_graft_inserts_missing_bos(grafted, input_ids):
    expected = grafted(input_ids, output_hidden_states=True).logits
    actual = grafted(input_ids[:, 1:], output_hidden_states=True, output_attentions=True)
    assert_close(actual.logits.log_softmax(-1), expected.log_softmax(-1)[:, 1:], atol=1e-3, rtol=0)
    assert actual.hidden_states[2].size(1) == actual.attentions[0].size(2) == input_ids.size(1) - 1
    embeddings = grafted.get_input_embeddings()(input_ids)
    assert_close(grafted(inputs_embeds=embeddings).logits, expected)


def test_graft_preserves_loss_on_full_context_without_bos(grafted, texts):
    input_ids = torch.tensor([GPT2.encode(" ".join(texts[:9]))[:1024].tolist()])
    native_loss = compute_loss(load_hf_model(DISTILGPT2), input_ids)
    assert compute_loss(grafted, input_ids) < native_loss + 0.05


@pytest.mark.parametrize("prefix", [[GPT2.bos], []], ids=["with_bos", "without_bos"])
def test_padded_cached_generation_matches_unbatched_forward(grafted, input_ids, prefix):
    prompts = [input_ids[0].tolist(), [*prefix, *GPT2.encode("It was").tolist()]]
    pad_count = len(prompts[0]) - len(prompts[1])
    batch = torch.tensor([prompts[0], [GPT2.bos] * pad_count + prompts[1]])
    mask = (torch.arange(batch.size(1)) >= torch.tensor([[0], [pad_count]])).long()
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "pad_token_id": GPT2.bos}
    output = grafted.generate(
        batch, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **options
    )
    for i, prompt in enumerate(prompts):
        sequence = torch.tensor([prompt + output.sequences[i, -5:-1].tolist()])
        actual = torch.stack(output.logits)[:, i].log_softmax(-1)
        assert_close(actual, compute_log_probs(grafted, sequence)[0, -5:], atol=1e-3, rtol=0)


def test_loaders_and_export_reproduce_graft_logits(graft_directory, grafted, input_ids, tmp_path):
    source = resolve_model_source(str(graft_directory))
    export.main([source.name, f"--out_dir={tmp_path}"])
    expected = compute_log_probs(grafted, input_ids)
    for logits in (
        load_model(source)(input_ids),
        load_subject(source.name).logits(input_ids),
        load_hf_model(tmp_path)(input_ids).logits,
    ):
        assert_close(logits.log_softmax(-1), expected, atol=1e-3, rtol=0)


def test_sample_matches_graft_generation(graft_directory, grafted, input_ids, capsys):
    flags = f"--start={TEXT}", "--temperature=0", "--max_new_tokens=4"
    sample.main([f"--init_from={graft_directory}", *flags])
    expected = grafted.generate(input_ids, max_new_tokens=4)[0, 1:].tolist()
    assert capsys.readouterr().out == GPT2.decode(expected) + "\n"


def test_evaluate_scores_graft(graft_directory, grafted, english, tmp_path):
    flags = f"--dataset={english}", "--block_size=32", "--rows=1", "--conditions=W4"
    evaluate.main([str(graft_directory), *flags, f"--csv={tmp_path}/table.csv"])
    table = dict(csv.reader((tmp_path / "table.csv").read_text().splitlines()))
    input_ids = torch.tensor(load_evaluation_set(open_corpus(english), 1, 32).token_ids).long()
    assert float(table["val/loss"]) == pytest.approx(compute_loss(grafted, input_ids), abs=1e-4)
    assert float(table["resid/max_bos"]) < 28
    quantized_losses = [value for key, value in table.items() if key.startswith("loss, W4")]
    assert quantized_losses and table["val/loss"] not in quantized_losses


def test_figures_plot_graft(graft_directory, grafted, input_ids, tmp_path):
    figures.main([str(graft_directory), f"--out_dir={tmp_path}", f"--prompt={TEXT}", "--figures=9"])
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["prompt_loss"] == pytest.approx(compute_loss(grafted, input_ids), abs=1e-4)
    assert summary["resid/max_bos"] < 28 and list(tmp_path.glob("09_*.png"))


def test_compare_writes_table_and_figure(graft_directory, tmp_path, capsys):
    compare.main([str(graft_directory), f"--picture={tmp_path}/grafts.png"])
    assert "neurons pruned" in capsys.readouterr().out and (tmp_path / "grafts.png").exists()


def test_graft_rejects_grafted_source(graft_directory, tmp_path):
    with pytest.raises(UserError, match="already a graft"):
        run_graft(graft_directory, tmp_path)


def test_regrowth_loads_graft_with_and_without_override(graft_directory, english, tmp_path):
    flags = f"--init_from={graft_directory}", f"--dataset={english}", "--eval_only", "--val_rows=4"
    for arm in ("pretrained_baseline", "pretrained_bos_override"):
        train.main([arm, "regrowth", *flags, f"--out_dir={tmp_path / arm}"])
    baseline, override = (read_metrics(run)[0] for run in sorted(tmp_path.iterdir()))
    assert override["resid/max_bos"] < 28 and baseline["val/loss"] > override["val/loss"] + 0.05


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gpt2"])
def test_override_without_pruning_preserves_logits(tmp_path, family):
    source = save_tiny_hf_model(family, tmp_path / "native")
    directory = run_graft(source, tmp_path / "graft", "--budget=0", "--conditions=W4")
    native, grafted = load_hf_model(source), load_hf_model(directory)
    input_ids = torch.randint(3, 250, (1, 12))
    input_ids[0, 0] = grafted.config.graft_bos_token
    expected = compute_log_probs(native, input_ids)
    assert_close(compute_log_probs(grafted, input_ids), expected, atol=2e-2, rtol=0)
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    generated = grafted.generate(input_ids[:, 1:], **options)
    assert_close(generated.logits, native.generate(input_ids, **options).logits, atol=2e-2, rtol=0)
    grafted.bos_override.normal_()
    assert not torch.allclose(compute_log_probs(grafted, input_ids), expected, atol=0.1)


def test_grafts_of_all_families_round_trip_in_one_process(tmp_path):
    models, input_ids = {}, torch.tensor([[5, 9, 33]])
    for family in FAMILIES:
        source = tmp_path / f"{family}_source"
        if family == "gpt2":
            export_model(make_random_model("baseline"), source)
        else:
            save_tiny_hf_model(family, source)
        directory = run_graft(source, tmp_path / family / "graft", "--conditions=W3")
        assert (directory / "hf_graft.py").read_bytes() == Path(hf_graft.__file__).read_bytes()
        models[family] = load_hf_model(directory)

    for family, model in models.items():
        directory, expected = tmp_path / family / "saved", model(input_ids).logits
        native_class = getattr(transformers, type(model).__name__.removeprefix("Grafted"))
        assert isinstance(model, native_class)
        model.save_pretrained(directory)
        original = json.loads((tmp_path / family / "graft/config.json").read_text())
        saved = json.loads((directory / "config.json").read_text())
        for key in ("auto_map", "architectures", "model_type", "vocab_size", "stock_type"):
            assert saved[key] == original[key]
        config = AutoConfig.from_pretrained(directory, trust_remote_code=True)
        assert pickle.loads(pickle.dumps(config)) == config
        assert AutoModelForCausalLM.from_config(config, trust_remote_code=True).bos_override.numel()
        assert_close(load_hf_model(directory)(input_ids).logits, expected)


def test_graft_of_llama_run_preserves_logits(tmp_path, english):
    flags = "llama", f"--dataset={english}", "--max_iters=1"
    run = run_tiny(tmp_path / "run", *flags, arm="baseline")
    grafted = load_hf_model(run_graft(run, tmp_path / "graft"))
    input_ids = torch.tensor([[GPT2.bos, 5, 6]])
    expected = load_model(resolve_model_source(str(run)))(input_ids).log_softmax(-1)
    assert_close(compute_log_probs(grafted, input_ids), expected, atol=2e-2, rtol=0)


def test_graft_of_masked_run_preserves_document_mask(tmp_path):
    input_ids = make_packed_batch(30, [0, 11, 20])
    run = run_tiny(tmp_path / "baseline", arm="baseline_doc_mask")
    directory = run_graft(run, tmp_path / "graft", "--budget=0")
    expected = load_model(resolve_model_source(str(run)))(input_ids).log_softmax(-1)
    subject, grafted = load_subject(str(directory)), load_hf_model(directory)
    for logits in (subject.logits(input_ids), grafted(input_ids).logits):
        assert_close(logits.log_softmax(-1), expected, atol=0.02, rtol=0)
    for source in (run_tiny(tmp_path / "override"), directory):
        with pytest.raises(UserError, match="already has the BOS override"):
            run_graft(source, tmp_path / "rejected", "--budget=0")


def test_native_class_rejects_original_and_resaved_graft(graft_directory, grafted, tmp_path):
    grafted.save_pretrained(tmp_path)
    for native_class, directory in (
        (transformers.GPT2LMHeadModel, graft_directory),
        (transformers.LlamaForCausalLM, graft_directory),
        (transformers.GPT2LMHeadModel, tmp_path),
    ):
        with pytest.raises(Exception, match="this is a graft"):
            native_class.from_pretrained(directory)
    assert torch.equal(load_hf_model(tmp_path).bos_override, grafted.bos_override)


def test_graft_keeps_source_precision_and_rejects_missing_weight(tmp_path):
    source = save_tiny_hf_model("gpt_neox", tmp_path / "native")
    directory = run_graft(source, tmp_path / "graft", "--dtype=bfloat16")
    weights = load_file(path := directory / "model.safetensors")
    original = load_hf_model(source).state_dict()
    attention_names = [name for name in original if ".attention." in name]
    assert attention_names and all(torch.equal(weights[x], original[x]) for x in attention_names)
    save_file({name.replace("lm_head", "old_name"): x.clone() for name, x in weights.items()}, path)
    with pytest.raises(ValueError, match=r"weight lm_head\.weight is missing.*incompatible"):
        load_hf_model(directory)


def test_stored_losses_match_transformers(graft_directory, grafted, english):
    batch = load_data_splits(load_subject(DISTILGPT2), english, 4, 32).test
    effects, native = read_effects(graft_directory), load_hf_model(DISTILGPT2)
    for model, scores in ((native, effects.before), (grafted, effects.after)):
        expected = [compute_loss(model, sequence) for sequence in batch.split(1)]
        assert scores.loss == pytest.approx(expected, abs=1e-3)
    assert effects.compute_loss_increase(effects.without_override).mean > 0.1


def test_effects_compute_loss_increase_and_recovery_percent():
    clean, degraded, recovered = [3.0, 4.0, 5.0, 6.0], [3.4, 4.38, 5.42, 6.4], [3.1, 4.1, 5.1, 6.1]
    before = Scores(clean, {"significant": degraded, "noisy": degraded}, {}, [])
    after = Scores(clean, {"significant": recovered, "noisy": [3.5, 4.2, 5.4, 6.4]}, {}, [])
    effects = Effects("", "", before, after, clean, [], [])
    increase = effects.compute_loss_increase(degraded)
    interval = increase.mean - increase.margin, increase.mean + increase.margin
    assert interval == pytest.approx(stats.ttest_rel(degraded, clean).confidence_interval())
    assert effects.compute_recovery_percent("significant").mean == pytest.approx(75)
    assert effects.compute_recovery_percent("noisy") is None


def test_loss_budget_limits_pruned_neuron_count(english):
    subject = load_subject(DISTILGPT2)
    input_ids = load_data_splits(subject, english, 1, 32).validation[:4]
    candidates = [pruning.Neuron(0, i, 0, 0) for i in range(0, 3072, 3)]

    def compute_ablated_loss(neurons):
        with pruning.ablate_neurons(subject, neurons):
            logits = subject.logits(input_ids[:, :-1])
            return torch.nn.functional.cross_entropy(logits.mT, input_ids[:, 1:])

    pruned = pruning.select_within_budget(subject, candidates, input_ids, 0.05)
    max_loss, over_budget = compute_ablated_loss([]) + 0.05, candidates[: len(pruned) + 1]
    assert compute_ablated_loss(pruned) <= max_loss < compute_ablated_loss(over_budget)


def test_budget_flag_controls_pruning(tmp_path, monkeypatch):
    source = save_tiny_hf_model("llama", tmp_path / "native")
    neurons = [pruning.Neuron(block, i, 1, 1) for block in range(3) for i in range(48)]
    monkeypatch.setattr(pruning, "find_bos_neurons", lambda *_: neurons)
    pruned_counts = []
    for budget in ("0", "9"):
        flags = f"--budget={budget}", "--block_size=16", "--conditions=W3"
        directory = run_graft(source, tmp_path / budget, *flags)
        pruned_counts.append(len(read_effects(directory).deleted))
    assert pruned_counts[0] < pruned_counts[1] == 144


def test_vector_scale_minimizes_next_mlp_activation(tmp_path, monkeypatch):
    source = save_tiny_hf_model("llama", tmp_path / "native")
    # BOS exceeds this max_abs in every block.
    activation_stats = pruning.ActivationStats(torch.ones(3, 48), torch.full((3,), 1e-3))
    monkeypatch.setattr(pruning, "measure_activation_stats", lambda *_: activation_stats)
    monkeypatch.setattr(pruning, "find_bos_neurons", lambda *_: [])
    directory = run_graft(source, tmp_path / "graft", "--conditions=W3")
    subject, vectors = load_subject(source), load_hf_model(directory).bos_override
    rms = vectors.square().mean(1, keepdim=True).sqrt()

    def measure_max_activations(vectors):
        with install_override(subject, vectors):
            return pruning.trace_bos(subject, "activation").abs().amax(1)

    by_scale = [measure_max_activations(scale * vectors / rms) for scale in (1, 0.3, 0.1)]
    assert_close(measure_max_activations(vectors), torch.stack(by_scale).amin(0))
    assert rms.min() < 0.5


def test_graft_of_gpt2_without_tokenizer_files_gets_gpt2_tokenizer(tmp_path):
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    flags = "--rows=2", "--block_size=8", "--conditions=FP8", f"--out_dir={tmp_path}/graft"
    graft.main([str(tmp_path / "model"), *flags])
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tmp_path / "graft", trust_remote_code=True
    )
    assert tokenizer.encode("Hello world") == [15496, 995]
