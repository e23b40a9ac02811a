"""Loading of pretrained weights, and sampling, compared with transformers."""

import json

from common.errors import UserError

import pytest
import reference
import torch
import torch.nn.functional as F
from helpers import (
    BOS,
    compute_fused_loss,
    make_packed_batch,
    make_random_model,
    read_metrics,
    run_tiny,
)
from torch.testing import assert_close
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import sample
import train
from config.parse import parse_config
from data.corpus import open_corpus
from data.evaluation_set import load_evaluation_set
from data.tokenizer import GPT2
from engine.loss import HeadLoss
from engine.onednn_linear import has_onednn, prepare_for_sampling
from model import GPT, GPTConfig
from runs.model_loading import apply_architecture, load_initial_weights, load_model
from runs.model_source import resolve_model_source


@pytest.fixture(scope="module")
def hf_gpt2():
    return GPT2LMHeadModel.from_pretrained("openai-community/gpt2").eval().requires_grad_(False)


@pytest.fixture(scope="module")
def packed_ids(texts):
    """One sequence of three documents, each of which is BOS and 40 tokens."""
    documents = [[50256, *GPT2.encode(text)[:40].tolist()] for text in texts[:3]]
    return torch.tensor([[token for document in documents for token in document]])


def load_gpt(name):
    return load_model(resolve_model_source(str(name)))


def save_tiny_gpt2(directory, **overrides):
    shape = {"vocab_size": 65, "n_positions": 96, "n_embd": 32, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**shape, initializer_range=0.3, **overrides)).eval()
    model.save_pretrained(directory, max_shard_size="40KB")
    return model


def sample_text(capsys, *flags):
    capsys.readouterr()
    sample.main(["--temperature=1", "--top_k=0", *flags])
    return capsys.readouterr().out


@pytest.mark.parametrize("name", ["openai-community/gpt2", "distilbert/distilgpt2"])
def test_logits_and_loss_match_transformers(name, packed_ids):
    with torch.no_grad():
        expected = GPT2LMHeadModel.from_pretrained(name)(packed_ids, labels=packed_ids)
        model = load_gpt(name)
        assert_close(model(packed_ids), expected.logits, rtol=5e-5, atol=1e-3)
        fused_loss = compute_fused_loss(model, packed_ids, chunk=50)
        assert_close(fused_loss, expected.loss, rtol=0, atol=1e-4)


def test_bfloat16_head_preserves_gpt2_loss(packed_ids):
    model = load_gpt("gpt2")
    with torch.no_grad():
        hidden, targets = model.hidden(packed_ids[:, :-1])[0], packed_ids[0, 1:]
        expected, actual = (
            HeadLoss.apply(hidden, model.wte.weight, targets, torch.ones(()), 200, dtype)
            for dtype in (torch.float32, torch.bfloat16)
        )
    assert abs(actual - expected) < 0.005


def test_calibrated_override_preserves_logits_in_every_document(hf_gpt2, packed_ids):
    checkpoint = resolve_model_source("gpt2").load_checkpoint()
    cfg = parse_config(["pretrained_bos_override", "--block_size=128", "--dropout=0.1"])
    cfg = apply_architecture(cfg, (), checkpoint.model_config)
    model = GPT(cfg.to_model_config(checkpoint.model_config))
    load_initial_weights(model, checkpoint, cfg)
    assert model.training and model.h[10].bos_override[447].item() == pytest.approx(3055.4, abs=0.1)
    expected = [hf_gpt2(document).logits for document in packed_ids.split(41, dim=1)]
    assert_close(model.eval()(packed_ids), torch.cat(expected, dim=1), rtol=5e-5, atol=1e-3)


def test_pretrained_arms_start_at_gpt2_loss_and_train(hf_gpt2, english, tmp_path):
    flags = """--block_size=32 --batch_size=2 --gradient_accumulation_steps=1 --eval_iters=1
    --probe_rows=1 --compile=false --dtype=float32 --device=cpu --wandb_log=false
    --max_iters=1 --warmup_iters=9""".split()
    batch = torch.tensor(load_evaluation_set(open_corpus(english), 2, 32).token_ids).long()
    expected_loss = hf_gpt2(batch, labels=batch).loss.item()
    for arm in ("pretrained_baseline", "pretrained_bos_override"):
        train.main([arm, *flags, f"--dataset={english}", f"--out_dir={tmp_path / arm}"])
        first, _, last = read_metrics(tmp_path / arm)
        assert first["val/loss"] == pytest.approx(expected_loss, abs=1e-4)
        assert round(first["resid/max_bos"]) == 3055 and last["val/loss"] != first["val/loss"]
        assert json.loads((tmp_path / arm / "config.json").read_text())["arm"] == arm
        (tmp_path / arm / "ckpt_000001.pt").unlink()  # 1.5 GB


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {
            "activation_function": "gelu",
            "scale_attn_by_inverse_layer_idx": True,
            "scale_attn_weights": False,
        },
    ],
)
def test_sharded_local_model_loads_and_initializes_run(tmp_path, overrides):
    input_ids = make_packed_batch(50, [0])
    expected = save_tiny_gpt2(tmp_path / "hf", **overrides)(input_ids).logits
    assert_close(load_gpt(tmp_path / "hf")(input_ids), expected, rtol=0, atol=1e-4)
    for max_iters in (5, 10):  # the second run resumes instead of loading --init_from again
        run_tiny(tmp_path / "run", f"--init_from={tmp_path}/hf", f"--max_iters={max_iters}")
    assert read_metrics(tmp_path / "run", "iter")[:7] == [0, 1, 2, 3, 4, 5, 5]


@pytest.mark.parametrize(
    ("overrides", "flag", "message"),
    [
        ({"n_inner": 7}, "--seed=1", "n_inner=7"),
        ({"tie_word_embeddings": False}, "--seed=1", "not tied"),
        ({}, "--block_size=97", "--block_size=96"),
        ({}, "--dataset={english}", "vocabulary of 65"),
    ],
)
def test_init_from_rejects_incompatible_model(tmp_path, english, overrides, flag, message):
    save_tiny_gpt2(tmp_path / "hf", **overrides)
    with pytest.raises(UserError, match=message):
        run_tiny(tmp_path / "run", f"--init_from={tmp_path}/hf", flag.format(english=english))


def test_nanogpt_checkpoint_loads_only_with_gpt2_vocabulary(tmp_path):
    args = {"n_layer": 2, "n_head": 2, "n_embd": 32, "block_size": 60}
    args |= {"bias": False, "vocab_size": 50304}
    model = GPT(GPTConfig(**args, gelu="none"))
    weights = {f"_orig_mod.transformer.{name}": w.mul_(9) for name, w in model.state_dict().items()}
    weights["_orig_mod.lm_head.weight"] = model.wte.weight.detach()
    torch.save({"model": weights, "model_args": args, "iter_num": 7}, tmp_path / "ckpt.pt")
    batch = make_packed_batch(30, [0, 9])
    expected = reference.compute_loss_and_gradients(model, batch)[0][..., :50257]
    assert_close(load_gpt(tmp_path).double()(batch[:, :-1]), expected)
    torch.save({"model": weights, "model_args": args | {"vocab_size": 65}}, tmp_path / "ckpt.pt")
    with pytest.raises(UserError, match="tokenizer of its own"):
        load_gpt(tmp_path)


def test_greedy_decoding_matches_transformers(hf_gpt2, capsys):
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    prompt = "The café 😀 sale ends"
    input_ids = torch.tensor([[50256, *tokenizer.encode(prompt)]])
    text = tokenizer.decode(hf_gpt2.generate(input_ids, max_new_tokens=30, do_sample=False)[0, 1:])
    flags = "--temperature=0", "--max_new_tokens=30", "--num_samples=2"
    sample.main(["--init_from=gpt2", f"--start={prompt}", *flags])
    assert capsys.readouterr().out == f"{text}\n{'-' * 15}\n{text}\n"


@pytest.mark.parametrize("arm", ["bos_override", "kv_bias", "gated_attention"])
@pytest.mark.parametrize("prompt_length", [3, 20])
def test_context_cropping_keeps_leading_bos(arm, prompt_length):
    model, prompt = make_random_model(arm, block_size=8), make_packed_batch(prompt_length, [0])
    weights = {name: w.double() for name, w in model.state_dict().items()}
    context, expected = [BOS, *prompt[0, 1:][-7:].tolist()], []
    for _ in range(25):
        context = context if len(context) <= 8 else [BOS, *context[-4:]]
        logits = reference.compute_logits(weights, model.config, torch.tensor(context))
        expected.append(logits[-1].argmax().item())
        context.append(expected[-1])
    head = prepare_for_sampling(model, 65, 1)
    assert torch.cat(list(sample.generate(model, head, prompt, 25, 0, 0))).tolist() == expected


def test_token_frequencies_follow_temperature_and_top_k():
    logits = torch.tensor([1.0, 3.0, 0.0, 2.0]).expand(20_000, 4)
    frequencies = sample.sample_next_token(logits, 2.0, 3).bincount() / 20_000
    expected = torch.tensor([1.0, 3.0, -torch.inf, 2.0]).div(2).softmax(0)
    assert_close(frequencies, expected, atol=0.015, rtol=0)


def test_high_temperature_sampling_excludes_vocabulary_padding(tmp_path, capsys):
    model = GPT2LMHeadModel(GPT2Config(vocab_size=60_000, n_embd=8, n_layer=1, n_head=1))
    model.save_pretrained(tmp_path)  # a sixth of its token ids are padding, and cannot be decoded
    flags = f"--init_from={tmp_path}", "--temperature=100", "--max_new_tokens=99"
    assert len(sample_text(capsys, *flags)) > 200


def test_stop_at_bos_truncates_each_sample(tmp_path, capsys):
    run = run_tiny(tmp_path, "--max_iters=0")
    flags = f"--out_dir={run}", "--num_samples=3", "--max_new_tokens=400"
    full = sample_text(capsys, *flags).split("-" * 15)
    truncated = sample_text(capsys, *flags, "--stop_at_bos").split("-" * 15)
    assert all("<BOS>" in text for text in full)
    assert [text.split() for text in truncated] == [text.split("<BOS>")[0].split() for text in full]
    with pytest.raises(UserError, match="with num_samples=10000000000 this needs"):
        sample_text(capsys, *flags, "--num_samples=10000000000")


def test_read_prompt_handles_file_and_end_of_text_token(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "prompt.txt").write_bytes("Café\r\nau lait".encode("utf-8-sig"))
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    assert sample.read_prompt("FILE:~/prompt.txt", GPT2) == tokenizer.encode("Café\nau lait")
    assert sample.read_prompt("<|endoftext|>", GPT2) == []
    assert sample.read_prompt("a<|endoftext|>b", GPT2) == tokenizer.encode("a<|endoftext|>b")


def test_sampling_falls_back_without_private_onednn_operators(tmp_path, capsys, monkeypatch):
    flags = f"--out_dir={run_tiny(tmp_path)}", "--max_new_tokens=20", "--temperature=0"
    expected = sample_text(capsys, *flags)
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr("engine.onednn_linear.has_onednn", has_onednn.__wrapped__)  # uncached
    assert sample_text(capsys, *flags) == expected


def test_float16_head_gradient_does_not_overflow_on_repeated_token():
    """In indented source code, the space token's head gradient sums thousands of large terms."""
    model = load_gpt("gpt2")
    input_ids = torch.tensor([[50256, *GPT2.encode(("if x:\n" + " " * 30) * 4).tolist()]])
    with torch.no_grad():
        hidden = model.hidden(input_ids[:, :-1])[0].repeat(60, 1)
    head = model.head[:1000].detach().requires_grad_()  # truncated for speed; includes the space
    targets = input_ids[0, 1:].repeat(60).clamp(max=999)
    logits = hidden.double() @ head.double().T
    (expected,) = torch.autograd.grad(F.cross_entropy(logits, targets), head)
    assert expected.abs().max() * len(targets) > 65504
    loss_scale = torch.tensor(64.0)
    HeadLoss.apply(hidden, head, targets, loss_scale, 8192, torch.float16).backward(loss_scale)
    assert (head.grad / loss_scale - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_head_loss_avoids_nan_when_token_loss_exceeds_88(dtype):
    hidden, head = torch.eye(4).requires_grad_(), torch.zeros(4, 4)
    head[1, 0] = 200  # position 0 has target 0, and assigns all probability to token 1
    targets, loss_scale = torch.arange(4), torch.ones(())
    loss = HeadLoss.apply(hidden, head, targets, loss_scale, 8, dtype)
    expected = F.cross_entropy(hidden @ head.T, targets)
    assert_close(loss, expected, rtol=0.01, atol=0)
    assert_close(*(torch.autograd.grad(x, hidden) for x in (loss, expected)), rtol=0.02, atol=0.01)
