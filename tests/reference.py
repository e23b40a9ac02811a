"""A dense float64 reference implementation of both blocks and every mechanism.

It shares no code with model.py, and runs one document at a time instead of using a document mask.
"""

import itertools
import math

import torch


def compute_logits(weights, config, tokens, activations=None):
    """Run one sequence. `activations` collects each block's tensors, one dict per document."""
    boundaries = [0, len(tokens)]
    if config.doc_mask:
        boundaries = sorted(
            {*boundaries, *(i for i, t in enumerate(tokens.tolist()) if t == config.bos_token)}
        )
    parts = [
        compute_document_logits(
            weights, config, tokens[a:b], 0 if config.reset_positions else a, activations
        )
        for a, b in itertools.pairwise(boundaries)
    ]
    return torch.cat(parts)


def compute_document_logits(w, config, tokens, first_position, activations):
    def apply_linear(name, x):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def apply_rms_norm(name, x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * w[f"{name}.weight"]

    def apply_norm(name, x):
        if config.rms_norm:
            return apply_rms_norm(name, x)
        return apply_rms_norm(name, x - x.mean(-1, keepdim=True)) + w.get(f"{name}.bias", 0)

    def apply_pre_norm(block, suffix, x):
        x = apply_norm(f"{block}ln_{suffix}", x)
        if config.gated_norm:
            low_rank = apply_linear(f"{block}gate_{suffix}.down", x)
            low_rank = low_rank / (1 + (-low_rank).exp())
            gate_logits = apply_linear(f"{block}gate_{suffix}.up", low_rank)
            x = x / (1 + (-gate_logits).exp())
        return x

    def project_output(part, x):
        x = apply_linear(f"{part}.c_proj", x)
        return apply_norm(f"{part}.post_norm", x) if config.sandwich_norm else x

    T, H, D = len(tokens), config.n_head, config.n_embd // config.n_head
    positions = first_position + torch.arange(T)
    x = w["wte.weight"][tokens] + (0 if config.rope else w["wpe.weight"][positions])
    for i in range(config.n_layer):
        h = f"h.{i}"
        normed = apply_pre_norm(f"{h}.", 1, x)
        q, k, v = apply_linear(f"{h}.attn.c_attn", normed).view(T, 3, H, D).permute(1, 2, 0, 3)
        if config.qk_norm:
            q, k = apply_rms_norm(f"{h}.attn.q_norm", q), apply_rms_norm(f"{h}.attn.k_norm", k)
        if config.rope:
            q, k = apply_rotary_emb(q, positions), apply_rotary_emb(k, positions)
        if config.bos_value_detach:
            v = torch.cat([v[:, :1].detach(), v[:, 1:]], dim=1)
        slot = {part: w.get(f"{h}.attn.slot.{part}") for part in ("key", "value", "logit")}
        out, pattern = compute_attention(q, k, v, config.slot, **slot)
        if config.xsa:
            out = out - v * (out * v).sum(-1, keepdim=True) / v.square().sum(-1, keepdim=True)
        if config.gated_attention:
            out = out * torch.sigmoid(apply_linear(f"{h}.attn.gate", normed)).T[..., None]
        x = x + project_output(f"{h}.attn", out.transpose(0, 1).reshape(T, -1))
        normed = apply_pre_norm(f"{h}.", 2, x)
        a = apply_linear(f"{h}.mlp.c_fc", normed)
        if config.swiglu:
            a = a / (1 + (-a).exp()) * apply_linear(f"{h}.mlp.c_up", normed)
        elif config.gelu == "tanh":
            a = a / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a**3)))
        else:
            a = a / 2 * (1 + torch.erf(a / math.sqrt(2)))
        mlp_output = project_output(f"{h}.mlp", a)
        x = x + mlp_output
        is_bos = (tokens == config.bos_token).double()[:, None]
        if config.bos_detach:
            x = is_bos * x.detach() + (1 - is_bos) * x
        is_overridden = config.bos_override or config.override_frozen
        if i < config.override_blocks if config.override_blocks else is_overridden:
            x = is_bos * w[f"{h}.bos_override"] + (1 - is_bos) * x
        if activations is not None:
            tensors = {"pattern": pattern, "v": v, "x": x, "mlp": mlp_output, "neurons": a}
            activations.setdefault(i, []).append(tensors)
    x = apply_pre_norm("", "f", x)
    return x @ w["wte.weight" if config.tied_head else "lm_head.weight"].T


def apply_rotary_emb(x, positions):
    """Treat the two halves of a head as the real and imaginary parts of complex numbers."""
    half = x.size(-1) // 2
    frequencies = torch.tensor([10_000 ** (-i / half) for i in range(half)], dtype=torch.float64)
    z = torch.complex(x[..., :half], x[..., half:]) * (1j * positions[:, None] * frequencies).exp()
    return torch.cat([z.real, z.imag], dim=-1)


def compute_attention(q, k, v, kind="none", key=None, value=None, logit=None):
    """Attend causally in one document, (H, T, D). The slot is an extra term of the softmax."""
    scores = (q @ k.mT / math.sqrt(q.size(-1))).exp().tril()
    slot_score = 0 if kind == "none" else 1
    if kind in ("kv_bias", "k_bias"):
        slot_score = (q @ key.mT / math.sqrt(q.size(-1))).exp()
    if kind == "sink_logit":
        slot_score = logit.exp()
    denominator = scores.sum(-1, keepdim=True) + slot_score
    pattern = scores / denominator
    slot_output = slot_score / denominator * value if kind == "kv_bias" else 0
    return pattern @ v + slot_output, pattern


def compute_loss_and_gradients(model, batch):
    w = {name: p.detach().cpu().double().requires_grad_() for name, p in model.named_parameters()}
    trainable = {name: p.requires_grad for name, p in model.named_parameters()}
    batch = batch.cpu()
    logits = torch.stack([compute_logits(w, model.config, sequence[:-1]) for sequence in batch])
    loss = -logits.log_softmax(-1).gather(2, batch[:, 1:, None]).mean()
    loss.backward()
    return (
        logits.detach(),
        loss.detach(),
        {name: p.grad for name, p in w.items() if trainable[name]},
    )
