"""Workers that time sampling and sink metrics, and that save the models which they load."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tools.bench.workers import Result
from tools.bench.workers.timing import time_call


def save_random_gpt2(output_directory: str) -> Result:
    """Save a GPT-2 with random weights, which do not affect speed, to avoid a download."""
    from transformers import GPT2Config, GPT2LMHeadModel

    GPT2LMHeadModel(GPT2Config()).save_pretrained(output_directory)
    return {}


def save_model_variants(native_directory: str, output_directory: str) -> Result:
    """Save the model in `native_directory` as an export with the BOS override, and as a graft."""
    from analyze.subject import install_override, load_subject
    from model import GPT
    from runs.model_loading import load_model
    from runs.model_source import resolve_model_source
    from tools.graft.export import extract_patch, write_native_graft
    from tools.graft.pruning import compute_override_vectors
    from tools.hf.model_directory import export_model

    directories = {
        "stock GPT-2": native_directory,
        "exported": f"{output_directory}/exported",
        "grafted": f"{output_directory}/grafted",
    }
    model_config = replace(
        load_model(resolve_model_source(native_directory)).config,
        bos_override=True,
        doc_mask=True,
        reset_positions=True,
    )
    export_model(GPT(model_config).eval(), Path(directories["exported"]))
    subject = load_subject(native_directory)
    install_override(subject, vectors := compute_override_vectors(subject))
    changes = extract_patch(subject, vectors, subject.tokens("A sequence to check."))
    write_native_graft(
        changes, resolve_model_source(native_directory), Path(directories["grafted"])
    )
    return {"directories": directories}


def time_sampling(
    use_transformers: bool, model_directory: str, device: str, dtype: str, batch_size: int
) -> Result:
    """Time sampling 128 tokens after a 16-token prompt, with temperature=0.8 and top_k=200."""
    import torch

    input_ids = torch.randint(50256, (batch_size, 16), device=device)
    torch_dtype = getattr(torch, dtype)
    if use_transformers:
        from transformers import GPT2LMHeadModel

        model: Any = GPT2LMHeadModel.from_pretrained(model_directory, dtype=torch_dtype)
        model.to(device)
    else:
        from engine.device import choose_device
        from engine.onednn_linear import prepare_for_sampling
        from runs.model_loading import load_model
        from runs.model_source import resolve_model_source
        from sample import generate

        model = load_model(resolve_model_source(model_directory)).to(
            choose_device(device), torch_dtype
        )
        lm_head = prepare_for_sampling(model, 50257, batch_size)

    def sample_tokens(token_count: int = 128) -> object:
        if not use_transformers:
            steps = generate(model, lm_head, input_ids, token_count, 0.8, 200)
            return [tokens.tolist() for tokens in steps]
        kwargs = {"do_sample": True, "temperature": 0.8, "top_k": 200, "eos_token_id": None}
        mask = torch.ones_like(input_ids)
        return model.generate(input_ids, max_new_tokens=token_count, attention_mask=mask, **kwargs)

    sample_tokens(4)  # warmup
    best_seconds = min(time_call(sample_tokens, device) for _ in range(2))
    return {"tokens_per_sec": batch_size * 128 / best_seconds}


def time_generation(model_directory: str, device: str) -> Result:
    """Time transformers' `generate` for 32 tokens after a 256-token prompt."""
    import torch
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(model_directory, trust_remote_code=True)
    input_ids = torch.randint(50256, (1, 256), device=device)
    input_ids[:, 0] = 50256
    mask = torch.ones_like(input_ids)
    kwargs = {"attention_mask": mask, "min_new_tokens": 32, "max_new_tokens": 32}
    model.to(device)
    seconds = [time_call(lambda: model.generate(input_ids, **kwargs), device) for _ in range(5)]
    return {"tokens_per_sec": 32 / min(seconds)}


def time_sink_metrics(use_transformers: bool, model_directory: str, device: str) -> Result:
    """Time all sink metrics of one sequence or, with transformers, only computing their inputs."""
    import torch

    input_ids = torch.randint(50256, (1, 1024), device=device)
    if use_transformers:
        from transformers import GPT2Model

        model: Any = GPT2Model.from_pretrained(model_directory, attn_implementation="eager")
        model.to(device).requires_grad_(False)
    else:
        from analyze.metrics import sink_metrics
        from analyze.subject import load_subject
        from engine.device import choose_device

        model = load_subject(model_directory, choose_device(device))

    def run_model() -> object:
        if use_transformers:
            return model(input_ids, output_attentions=True, output_hidden_states=True)
        return sink_metrics(model, [input_ids])

    best_seconds = min(time_call(run_model, device) for _ in range(3))
    return {"tokens_per_sec": input_ids.numel() / best_seconds}
