"""The learning rate schedule, Muon, and float16 loss scaling."""

import math

from common.errors import UserError

import pytest
import torch
from helpers import TINY, load_last_weights, make_random_model, read_metrics, run_tiny

from config.parse import parse_config
from engine import kernels, precision
from engine.distributed import DistributedContext
from engine.muon import Muon, orthogonalize
from engine.optimizer import Optimizer
from engine.schedule import describe_schedule, get_lr
from runs.resolve_config import resolve_command


def get_lrs(flags, *steps):
    return [get_lr(parse_config(flags.split()), step) for step in steps]


def test_schedules_return_expected_lrs():
    cosine = "--warmup_iters=9 --lr_decay_iters=109 --learning_rate=1 --min_lr=0.1"
    assert get_lrs(cosine, 0, 8, 9, 59, 109, 500) == pytest.approx([0.1, 0.9, 1, 0.55, 0.1, 0.1])
    trapezoid = "fast --max_iters=100 --learning_rate=1 --cooldown=0.4"
    assert get_lrs(trapezoid, 0, 60, 80, 100) == pytest.approx([1, 1, 0.5, 0])


def test_constant_lr_applies_without_warmup(tmp_path):
    before = load_last_weights(run_tiny(tmp_path / "initial", "--max_iters=0"))
    flags = "--decay_lr=false", "--max_iters=1", "--weight_decay=0", "--embedding_lr=0"
    after = load_last_weights(run_tiny(tmp_path / "trained", *flags))
    update = after["h.0.mlp.c_fc.weight"] - before["h.0.mlp.c_fc.weight"]
    assert update.abs().median() == pytest.approx(3e-3, rel=0.01)  # Adam's first update is ±lr
    assert torch.equal(after["wte.weight"], before["wte.weight"])
    assert get_lrs("--decay_lr=false", 0, 10**6) == [6e-4, 6e-4]


def test_low_lr_does_not_increase_during_decay(tmp_path):
    assert get_lrs("--learning_rate=1e-5", 2000, 600_000) == pytest.approx([1e-5, 1e-6])
    parent = run_tiny(tmp_path / "parent", "--max_iters=1")
    assert resolve_command([f"--init_from={parent}", "--learning_rate=1e-5"]).cfg.min_lr < 1e-5
    with pytest.raises(UserError, match="would rise"):
        run_tiny(tmp_path / "rejected", "--learning_rate=1e-5", "--min_lr=6e-5")


def test_schedule_description_warns_if_run_ends_during_warmup():
    warning = "ends inside its warmup"
    description = describe_schedule(parse_config(["pretrained_bos_override", "--max_iters=200"]))
    assert f"{warning} of 2,000 steps" in description and "only reaches 6e-05" in description
    assert warning not in describe_schedule(parse_config(["pretrained_bos_override"]))


def test_schedule_description_lists_independent_lrs():
    description = describe_schedule(parse_config(["llama", "fast", "--learning_rate=1e-5"]))
    assert "do not follow learning_rate=1e-05: muon_lr=0.01, embedding_lr=0.03" in description


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_matches_torch_implementation(dtype):
    shapes = [(32, 32), (32, 32), (96, 32), (32, 96), (32, 96)]
    initial = [torch.randn(shape) for shape in shapes]
    actual, expected = [w.clone() for w in initial], [w.clone() for w in initial]
    muon = Muon({str(i): w for i, w in enumerate(actual)}, 0.1, dtype)
    torch_muon = torch.optim.Muon(expected, lr=0.02, weight_decay=0.1)
    for _ in range(3):
        for i, weight in enumerate(actual):
            weight.grad = torch.randn_like(weight) * 10.0**-i
            expected[i].grad = weight.grad.clone()
        muon.step(0.02)
        torch_muon.step()
    for i, weight in enumerate(expected):  # torch always orthogonalizes in bfloat16
        assert (actual[i] - weight).norm() < 0.04 * (weight - initial[i]).norm()
        expected_momentum = torch_muon.state[weight]["momentum_buffer"]
        torch.testing.assert_close(muon.momentum[str(i)], expected_momentum)


@pytest.mark.parametrize("shape", [(64, 64), (172, 64), (64, 172)])
@pytest.mark.parametrize("condition_exponent", [0, 3, 8])
def test_float32_orthogonalization_matches_polynomial_of_singular_values(shape, condition_exponent):
    u, v = (torch.linalg.qr(torch.randn(2, size, 64, dtype=torch.float64)).Q for size in shape)
    singular_values = torch.logspace(0, -condition_exponent, 64, dtype=torch.float64)
    actual = orthogonalize((u * singular_values @ v.mT).float(), torch.float32)
    s = singular_values / singular_values.norm()
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    expected = u * s @ v.mT
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_muon_orthogonalizes_q_k_and_v_separately():
    cfg = parse_config([*TINY, "--optimizer=muon", "--muon_weight_decay=0", "--grad_clip=0"])
    model = make_random_model("bos_override")
    optimizer = Optimizer(model, cfg, DistributedContext(torch.device("cpu")))
    weight = model.h[0].attn.c_attn.weight
    rotations = torch.linalg.qr(torch.randn(3, 32, 32)).Q
    weight.grad.copy_((rotations * torch.tensor([1, 1e-2, 1e-4])[:, None, None]).flatten(0, 1))
    before = weight.detach().clone()
    optimizer.step(cfg.learning_rate, optimizer.reduce_gradients())
    singular_values = torch.linalg.svdvals((weight.detach() - before).view(3, 32, 32) / cfg.muon_lr)
    assert singular_values.min() > 0.6 and singular_values.max() < 1.3


def test_float16_overflow_repeats_step_at_lower_scale(tmp_path, monkeypatch):
    monkeypatch.setattr(precision.LossScaler, "INITIAL_SCALE", 2.0**30)
    flags = "--max_iters=3", "--decay_lr=false"
    float32_run = run_tiny(tmp_path / "float32", *flags)
    float16_run = run_tiny(tmp_path / "float16", *flags, "--dtype=float16")
    for key, tolerance in (("val/loss", {"abs": 2e-3}), ("grad_norm", {"rel": 0.01})):
        expected = read_metrics(float32_run, key)
        assert read_metrics(float16_run, key) == pytest.approx(expected, **tolerance)
    assert torch.load(float16_run / "ckpt_000003.pt")["optimizer"]["scaler"]["scale"] < 2**25


def test_overflow_at_every_scale_fails_without_checkpoint(tmp_path, monkeypatch):
    compute_loss = kernels.compute_training_loss

    def compute_overflowing_loss(*args):
        (loss := compute_loss(*args)).register_hook(lambda gradient: gradient * math.inf)
        return loss

    monkeypatch.setattr(kernels, "compute_training_loss", compute_overflowing_loss)
    with pytest.raises(UserError, match="float16 overflows at every loss scale"):
        run_tiny(tmp_path, "--dtype=float16")
    assert not list(tmp_path.glob("*.pt"))
