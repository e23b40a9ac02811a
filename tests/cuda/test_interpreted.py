"""train.py's own optimizer step, through the generated kernels, against the float64 reference.

The text is Python's own documentation, or the "text" fields of the .jsonl file that $TEXT names.
"""

import copy
import itertools
import json
import os
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

from mock_gpu import CUDA, FAKE, get_cpu_copy, make_fake_tensor, register_cpu_mask

import pytest
import reference
import torch
import torch.nn.functional as F
from mock_step import ALL_MECHANISMS, MockStep

import train
from config.parse import parse_config
from data.tokenizer import Tokenizer
from engine.distributed import DistributedContext
from engine.loss import compute_head_loss
from engine.memory import MicroBatch
from engine.optimizer import Optimizer
from engine.precision import make_autocast
from engine.signals import SignalHandler
from model import GPT, GPTConfig
from runs.model_loading import load_model
from runs.model_source import resolve_model_source
from runs.state import TrainState

BOS, STEPS, LEARNING_RATE = 256, 3, 2e-3  # a token is a byte, since the interpreter is slow
TINY = f"""--n_layer=2 --n_head=2 --n_embd=128 --block_size=384 --batch_size=2 --loss_chunk=512
--gradient_accumulation_steps=1 --learning_rate={LEARNING_RATE} --decay_lr=false --grad_clip=0
--weight_decay=0"""
TOLERANCE = {"bfloat16": 3e-2, "float16": 5e-3}  # of each parameter's gradient, relative
# The slot key's gradient is small, and its rounding error reaches 8e-3 in eager float16 too.
SLOT_KEY_TOLERANCE = TOLERANCE | {"float16": 1e-2}


def make_packed_batches():
    """Return one batch per step, of packed BOS-prefixed paragraphs."""
    texts = list(topics.values())
    if path := os.environ.get("TEXT"):
        texts = [json.loads(line)["text"] for line in Path(path).read_bytes().splitlines()]
    paragraphs = (part for text in texts for part in text.split("\n\n") if part.strip())
    tokens = itertools.chain.from_iterable([BOS, *part.encode()] for part in paragraphs)
    batches = torch.tensor(list(itertools.islice(tokens, STEPS * 2 * 385))).view(STEPS, 2, 385)
    batches[..., 0] = BOS
    assert (batches[..., 1:] == BOS).any()
    return batches


class Trainer:
    """Runs the loop, the optimizer and the mask on the CPU, and compiled code on the mock GPU."""

    def __init__(self, flags, dtype, monkeypatch):
        torch.manual_seed(0)
        self.cfg = parse_config(f"{flags} {TINY} --dtype={dtype}".split())
        self.model = GPT(self.cfg.to_model_config(GPTConfig(vocab_size=BOS + 1, bos_token=BOS)))
        for p in self.model.parameters():
            p.data += 0.05 * torch.randn_like(p)  # so that attention is not uniform
        self.mock_step, self.corrupt_table = None, ""
        monkeypatch.setattr(train, "compile_loss", lambda *_: self.compute_loss)
        monkeypatch.setattr(train, "choose_kernel", lambda *_: "flex")
        context = DistributedContext(torch.device("cpu"))
        state = TrainState(self.model, Optimizer(self.model, self.cfg, context))
        micro_batch = MicroBatch(self.cfg, context)
        self.train_step = train.make_train_step(
            self.cfg, state, micro_batch, SignalHandler(context)
        )

    def compute_loss(self, model, batch, mask, chunk_size, scale):
        self.mock_step = self.mock_step or MockStep(self.cfg, model)
        if self.corrupt_table:
            table = getattr(mask.blocks, self.corrupt_table)
            table[0, 0, -1] -= 1  # one tile fewer
        gpu_batch, gpu_mask = self.mock_step.make_inputs(batch)
        register_cpu_mask(gpu_mask, mask)
        loss, gradients = self.mock_step.compute_loss_and_gradients(gpu_batch, gpu_mask, scale)
        return PrecomputedLoss.apply(
            get_cpu_copy(loss), [get_cpu_copy(g) for g in gradients], *model.parameters()
        )

    def run_step(self, batch):
        """Return the loss, and the relative error of each parameter's gradient, by name."""
        expected = reference.compute_loss_and_gradients(self.model, batch)[2]
        loss, _ = self.train_step(batch)
        gradients = {name: p.grad for name, p in self.model.named_parameters()}
        errors = {name: (gradients[name] - g).norm() / g.norm() for name, g in expected.items()}
        return loss.item(), {name: error.item() for name, error in errors.items()}


class PrecomputedLoss(torch.autograd.Function):
    """A loss with precomputed gradients."""

    @staticmethod
    def forward(ctx, loss, gradients, *parameters):
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx, scale):
        return None, None, *ctx.gradients


def compute_reference_losses(model, batches):
    model, losses = copy.deepcopy(model).double(), []
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95))
    for batch in batches:
        _, loss, gradients = reference.compute_loss_and_gradients(model, batch)
        for name, p in model.named_parameters():
            p.grad = gradients[name]
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [
        ("bos_override", "bfloat16"),
        ("bos_override", "float16"),
        ("k_bias", "bfloat16"),
        ("gated_attention", "bfloat16"),
        (ALL_MECHANISMS, "float16"),  # its lower tolerance detects smaller errors
    ],
)
def test_training_matches_reference(flags, dtype, monkeypatch):
    trainer, batches = Trainer(flags, dtype, monkeypatch), make_packed_batches()
    expected = compute_reference_losses(trainer.model, batches)
    losses, step_errors = zip(*map(trainer.run_step, batches), strict=True)
    print(f"\n{flags}, {dtype}: losses {losses}, reference {expected}")
    for errors in step_errors:
        print("largest gradient errors:", Counter(errors).most_common(3))
        for name, error in errors.items():
            tolerance = SLOT_KEY_TOLERANCE if name.endswith("slot.key") else TOLERANCE
            assert error < tolerance[dtype], name
    assert losses == pytest.approx(expected, abs=0.01) and losses[-1] < losses[0] - 0.5


def test_gradient_check_detects_corrupt_tile_table(monkeypatch):
    trainer = Trainer("bos_override", "bfloat16", monkeypatch)
    for trainer.corrupt_table in ("kv_num_blocks", "q_num_blocks"):  # forward, backward
        _, errors = trainer.run_step(make_packed_batches()[0])
        assert max(errors.values()) > TOLERANCE["bfloat16"]


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_head_loss_matches_reference_on_released_gpt2(dtype):
    """Its logits are near -100. The vocabulary is cut to 1,000, since the interpreter is slow."""
    torch.compiler.reset()
    gpt2 = load_model(resolve_model_source("gpt2")).requires_grad_(False)
    text = topics["assert"][:400]
    token_ids = torch.tensor([50256, *Tokenizer(1000).encode(text).tolist()])[:129]
    inputs = gpt2.hidden(token_ids[None, :-1])[0], gpt2.head[:1000].clone()
    exact = [x.double().requires_grad_() for x in inputs]
    expected_loss = F.cross_entropy(exact[0] @ exact[1].T, token_ids[1:])
    expected_gradients = torch.autograd.grad(expected_loss, exact)

    gpu_inputs = [make_fake_tensor(x).requires_grad_() for x in inputs]
    targets, scale = make_fake_tensor(token_ids[1:].clone()), make_fake_tensor(torch.tensor(64.0))
    loss_fn = torch.compile(compute_head_loss, fullgraph=True)
    with FAKE:
        with make_autocast(CUDA, getattr(torch, dtype)):
            loss = loss_fn(*gpu_inputs, targets, scale, 8192)
        gradients = torch.autograd.grad(loss, gpu_inputs, scale)
    assert get_cpu_copy(loss).item() == pytest.approx(expected_loss.item(), abs=0.01)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert (get_cpu_copy(actual) / 64 - expected).norm() < TOLERANCE[dtype] * expected.norm()
