"""The model and its kernels against the dense reference."""

import itertools

import pytest
import reference
import torch
from helpers import (
    ARMS,
    BOS,
    DEVICE,
    compute_fused_loss,
    make_model_config,
    make_packed_batch,
    make_random_model,
)
from torch.nn.attention import flex_attention
from torch.testing import assert_close

from attention import Attend, KVCache, make_block_mask, make_mask
from config.parse import list_masked_arms
from engine.loss import compute_loss_sum, compute_training_loss
from engine.precision import MixedPrecisionModel, make_autocast
from model import GPT

LAYOUTS = [0], [0, 170, 171, 256], [5, 128]
GPU_ARMS = [*list_masked_arms(), "kv_bias llama"]


def assert_matches_reference(model, batch, kernel, tolerance, loss_fn=compute_training_loss):
    logits, loss, gradients = reference.compute_loss_and_gradients(model, batch)
    options = {"rtol": tolerance, "atol": tolerance, "check_dtype": False, "check_device": False}
    actual_loss = compute_fused_loss(model, batch, kernel, loss_fn=loss_fn)
    (3 * actual_loss).backward()
    assert_close(actual_loss, loss, **options)
    actual_gradients = {n: p.grad / 3 for n, p in model.named_parameters() if p.requires_grad}
    assert_close(actual_gradients, gradients, **options)
    if loss_fn is compute_training_loss:
        assert_close(model(batch[:, :-1], model.mask(batch[:, :-1], kernel)), logits, **options)


@pytest.mark.parametrize("kernel", ["sdpa", "bands"])
@pytest.mark.parametrize("arm", ARMS)
def test_outputs_and_gradients_match_reference(arm, kernel):
    model = make_random_model(arm).double()
    assert_matches_reference(model, make_packed_batch(301, *LAYOUTS), kernel, 1e-10)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("arm", ARMS)
def test_eager_flex_attention_matches_reference(arm, monkeypatch):
    # Only the compiled CPU kernel lacks a backward pass; eager mode just has a device check.
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    assert_matches_reference(make_random_model(arm), make_packed_batch(301, *LAYOUTS), "flex", 1e-4)


def test_flex_path_traces_as_one_graph(monkeypatch):
    """The aot_eager backend stops before kernel generation, so this runs on a CPU."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    model = make_random_model("kv_bias", bos_override=True)
    traced = torch.compile(
        compute_training_loss, fullgraph=True, dynamic=False, backend="aot_eager"
    )
    assert_matches_reference(model, make_packed_batch(301, *LAYOUTS), "flex", 1e-4, traced)
    model.zero_grad()
    with torch.compiler.set_stance("fail_on_recompile"):
        batch = make_packed_batch(301, [0, 9], [0], [0, 1, 2])
        assert_matches_reference(model, batch, "flex", 1e-4, traced)


@pytest.mark.parametrize("length", [1, 127, 129])
@pytest.mark.parametrize("kernel", ["sdpa", "bands"])
def test_odd_lengths_and_small_heads_match_reference(length, kernel):
    model = make_random_model("sink_logit", n_head=4, bias=False, gelu="none").double()
    assert_matches_reference(model, make_packed_batch(length + 1, *LAYOUTS), kernel, 1e-10)


def test_sequence_of_500_documents_matches_reference():
    model = make_random_model("bos_override", block_size=1000).double()
    assert_matches_reference(model, make_packed_batch(1001, range(0, 1000, 2)), "bands", 1e-10)


def test_model_rejects_sequence_longer_than_block_size():
    with pytest.raises(ValueError, match="block_size=600"):
        make_random_model("baseline")(make_packed_batch(601, [0]))


@pytest.mark.parametrize("length", [1, 127, 128, 129, 640, 1000])
def test_block_mask_lists_exactly_the_required_tiles(length):
    bos_probabilities = torch.tensor([0, 0.001, 0.003, 0.003, 0.01, 0.01, 0.5, 0])
    is_bos = torch.rand(8, length) < bos_probabilities[:, None]
    is_bos[7, ::128] = True
    document_ids = is_bos.cumsum(1)
    allowed = (document_ids[:, :, None] == document_ids[:, None]).tril()
    mask = make_block_mask(make_mask(is_bos, True, True, "sdpa").start)
    tiles = range(-(-length // 128))
    for b, i in itertools.product(range(8), tiles):
        partial = set(mask.kv_indices[b, 0, i, : mask.kv_num_blocks[b, 0, i]].tolist())
        full = set(mask.full_kv_indices[b, 0, i, : mask.full_kv_num_blocks[b, 0, i]].tolist())
        tile = [allowed[b, 128 * i : 128 * i + 128, 128 * j : 128 * j + 128] for j in tiles]
        assert partial | full == {j for j in tiles if tile[j].any()}
        assert full == {j for j in range(i) if tile[j].all()}
        assert not partial & full


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1024, 129])
def test_compiled_flex_kernel_masks_each_sequence_separately(length):
    layouts = [0], [0, 600], range(0, 1000, 2), [0, 128, 256, 900]
    mask = make_mask((make_packed_batch(length, *layouts) == BOS).to(DEVICE), True, True, "flex")
    q, k, v = torch.randn(3, 4, 2, length, 16).unbind()
    with torch.no_grad():
        attend = torch.compile(Attend(), fullgraph=True, dynamic=False)
        out = attend(q.to(DEVICE), k.to(DEVICE), v.to(DEVICE), mask, None).cpu()
    for b, starts in enumerate(layouts):
        for span in itertools.pairwise([*(s for s in starts if s < length), length]):
            parts = [t[b, :, slice(*span)].double() for t in (q, k, v, out)]
            assert_close(parts[3], reference.compute_attention(*parts[:3])[0], atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("arm", GPU_ARMS if DEVICE == "cuda" else ["kv_bias llama"])
def test_compiled_training_graph_matches_reference(arm):
    """Use the device's default kernel. Changing the document count must not recompile."""
    torch.compiler.reset()
    kernel = "flex" if DEVICE == "cuda" else "bands"
    model = make_random_model(arm, n_layer=1).to(DEVICE)
    compiled = torch.compile(compute_training_loss, fullgraph=True, dynamic=False)
    batch = make_packed_batch(385, *LAYOUTS).to(DEVICE)
    assert_matches_reference(model, batch, kernel, 2e-4, compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        for bos_count in range(1, 13):
            layouts = [torch.randperm(385)[:bos_count] for _ in LAYOUTS]
            batch = make_packed_batch(385, *layouts).to(DEVICE)
            loss = compute_fused_loss(model, batch, kernel, loss_fn=compiled)
            expected = compute_loss_sum(model, batch).item() / (3 * 384)
            assert loss.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("arm", ["baseline_doc_mask", "bos_override", "kv_bias"])
def test_documents_are_isolated(arm):
    model, sequence = make_random_model(arm).double(), make_packed_batch(50, [0, 20])
    edited = sequence.clone()
    edited[0, 1:20] = (edited[0, 1:20] + 1) % BOS
    assert torch.equal(model(sequence)[:, 20:], model(edited)[:, 20:])
    assert_close(model(sequence)[:, 20:], model(sequence[:, 20:]))


@pytest.mark.parametrize("arm", ARMS)
def test_kv_cache_preserves_hidden_states(arm):
    model, batch = make_random_model(arm).double(), make_packed_batch(20, [0, 3, 12], [0, 19])
    cache = [KVCache(20) for _ in model.h]
    with torch.no_grad():
        steps = [model.hidden(batch[:, :end], cache=cache) for end in (5, 8, *range(9, 21))]
        assert_close(torch.cat(steps, dim=1), model.hidden(batch))


def test_arms_share_initial_values_of_common_weights():
    def init_weights(arm, seed):
        return GPT(make_model_config(arm, n_embd=128), seed).state_dict()

    base = init_weights("baseline", 5)
    for arm in ARMS:
        state = init_weights(arm, 5)
        common = [name for name in base if name in state and state[name].shape == base[name].shape]
        assert len(common) > 10 and all(torch.equal(state[name], base[name]) for name in common)
    assert not torch.equal(init_weights("baseline", 6)["wte.weight"], base["wte.weight"])
    assert base["h.0.mlp.c_fc.weight"].std() == pytest.approx(0.02, rel=0.05)
    assert base["h.0.mlp.c_proj.weight"].std() == pytest.approx(0.01, rel=0.05)
    assert init_weights("kv_bias", 5)["h.1.attn.slot.value"].std() == pytest.approx(0.02, rel=0.3)
    for arm, name in [
        ("bos_override", "bos_override"),
        ("sink_logit", "attn.slot.logit"),
        ("gated_attention", "attn.gate.weight"),
    ]:
        assert not init_weights(arm, 5)[f"h.1.{name}"].any()


@pytest.mark.parametrize("bias", [False, True])
def test_mixed_precision_gradients_match_reference(bias):
    model, batch = make_random_model("gated_attention", bias=bias), make_packed_batch(101, *LAYOUTS)
    mixed_model = MixedPrecisionModel(model, torch.float16)
    for p in model.parameters():
        p.data *= 0.9  # simulate an optimizer step after the float16 copy was made
        p.grad = torch.zeros_like(p)
    mixed_model.refresh_weights()
    for sequence in batch.split(1):
        with make_autocast(batch.device, torch.float16):
            compute_fused_loss(mixed_model.model, sequence).backward(torch.tensor(1 / 3))
    for name, expected in reference.compute_loss_and_gradients(model, batch)[2].items():
        assert (model.get_parameter(name).grad - expected).norm() < 0.01 * expected.norm(), name
