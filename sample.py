"""Sample from a run or from GPT-2: `python sample.py --init_from=gpt2 --start="The sale ends"`."""

import codecs
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from common.cli import Count, NonNegative, Positive, Seed, parse_options
from common.errors import UserError, disable_interrupt_traceback, run_command

if __name__ == "__main__":
    disable_interrupt_traceback()  # before the slow imports

import torch
from torch import Tensor

from attention import KVCache
from data.tokenizer import END_OF_TEXT, Tokenizer, get_tokenizer
from engine.consistency_checks import check_kv_cache_agrees
from engine.device import choose_device
from engine.memory import report_oom, require_memory
from engine.onednn_linear import prepare_for_sampling
from model import GPT
from runs.model_loading import load_model
from runs.model_source import resolve_model_source


@dataclass(frozen=True)
class Options:
    """Generate text. All samples form one batch, and the first is streamed to the console.

    usage: python sample.py --out_dir=RUN [--start=TEXT]
           python sample.py --init_from=gpt2 [--start=TEXT]
    """

    init_from: str = "resume"  # resume (the run in out_dir), a checkpoint, or a GPT-2 name
    out_dir: str = ""  # a run directory
    start: str = ""  # the prompt, or FILE:prompt.txt; BOS is prepended, and <|endoftext|> is BOS
    num_samples: Positive = 1  # number of samples
    max_new_tokens: Count = 500  # number of tokens in each sample
    block_size: Positive | None = None  # context length (default: as in training)
    stop_at_bos: bool = False  # end each sample where its document ends
    temperature: NonNegative = 0.8  # 0 is greedy decoding
    top_k: Count = 200  # sample from this many of the most likely tokens; 0 means all
    seed: Seed = 1337  # seeds the sampling
    device: str = "auto"  # cuda, cuda:N or cpu (auto: cuda if the machine has a GPU)
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"  # bfloat16 is faster, less exact


def main(argv: list[str]) -> None:
    positional_args, options = parse_options(Options, argv)
    name = options.out_dir if options.init_from == "resume" else options.init_from
    if positional_args or not name:
        raise UserError("name the model with --out_dir=RUN or --init_from=gpt2; see --help")
    device = choose_device(options.device)
    model = load_model(resolve_model_source(name))
    check_kv_cache_agrees(model)
    model.to(device, getattr(torch, options.dtype))
    block_size = options.block_size or model.config.block_size
    if block_size > model.config.block_size and not model.config.rope:
        raise UserError(
            f"--block_size={block_size} must be at most {model.config.block_size}, where the "
            f"learned positions of {name} end"
        )
    model.config = replace(model.config, block_size=block_size)
    tokenizer = get_tokenizer(model.config.vocab_size)
    prompt = read_prompt(options.start, tokenizer)
    sample_bytes = count_sample_bytes(model, 1 + len(prompt) + options.max_new_tokens)
    require_memory(options.num_samples * sample_bytes, device, f"num_samples={options.num_samples}")
    with report_oom("Lower --num_samples"):
        print_samples(model, tokenizer, prompt, options)


def read_prompt(start: str, tokenizer: Tokenizer) -> list[int]:
    """Return the token ids of the --start value, without the first BOS."""
    if start.startswith("FILE:"):
        try:
            start = Path(start.removeprefix("FILE:")).expanduser().read_text("utf-8-sig")
        except UnicodeError:
            raise UserError(f"{start} is not UTF-8 text; save it as UTF-8") from None
    documents = start.removeprefix(END_OF_TEXT).split(END_OF_TEXT)
    return [t for text in documents for t in [tokenizer.bos, *tokenizer.encode(text).tolist()]][1:]


def count_sample_bytes(model: GPT, length: int) -> int:
    """Return the size of the KV cache and logits for one sample of `length` tokens."""
    config = model.config
    cache_size = 2 * config.n_layer * config.n_embd * min(length, config.block_size)
    return (cache_size + config.vocab_size) * model.head.element_size()


def print_samples(model: GPT, tokenizer: Tokenizer, prompt: list[int], options: Options) -> None:
    torch.manual_seed(options.seed)
    idx = torch.tensor([[tokenizer.bos, *prompt]] * options.num_samples, device=model.head.device)
    head = prepare_for_sampling(model, tokenizer.vocab_size, options.num_samples)
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode  # a character may span tokens
    print(tokenizer.decode(prompt), end="", flush=True)
    unfinished: dict[int, list[int]] = {i: [] for i in range(options.num_samples)}
    samples = list(unfinished.values())
    for tokens in generate(
        model, head, idx, options.max_new_tokens, options.temperature, options.top_k
    ):
        for i, token in enumerate(tokens.tolist()):
            if options.stop_at_bos and token == tokenizer.bos:
                unfinished.pop(i, None)
            if i in unfinished:
                samples[i].append(token)
        if 0 in unfinished:
            print(decode(tokenizer.to_bytes(samples[0][-1:])), end="", flush=True)
        if not unfinished:
            break
    print(decode(b"", True))
    for sample in samples[1:]:
        print("-" * 15, tokenizer.decode(prompt + sample), sep="\n")


@torch.inference_mode()
def generate(
    model: GPT,
    head: Callable[[Tensor], Tensor],
    idx: Tensor,
    max_new_tokens: int,
    temperature: float,
    top_k: int,
) -> Iterator[Tensor]:
    """Yield the next tokens (B,) of the sequences `idx` (B, T), which begin with BOS."""
    block_size = model.config.block_size
    cache: list[KVCache] = []
    for _ in range(max_new_tokens):
        if idx.size(1) > block_size:
            # Positions are absolute, so cropping invalidates the cache. Drop half, to crop rarely.
            kept_count = block_size // 2 if cache else block_size - 1
            idx, cache = torch.cat([idx[:, :1], idx[:, idx.size(1) - kept_count :]], dim=1), []
        cache = cache or [KVCache(min(block_size, idx.size(1) + max_new_tokens)) for _ in model.h]
        tokens = sample_next_token(head(model.hidden(idx, cache=cache)[:, -1]), temperature, top_k)
        idx = torch.cat([idx, tokens[:, None]], dim=1)
        yield tokens


def sample_next_token(logits: Tensor, temperature: float, top_k: int) -> Tensor:
    if temperature < 1e-30:  # effectively zero in float32
        return logits.argmax(-1)
    if 0 < top_k < logits.size(-1):
        top_logits, tokens = logits.topk(top_k)
        return tokens.gather(1, sample_next_token(top_logits, temperature, 0)[:, None])[:, 0]
    shifted_logits = logits.float() - logits.amax(-1, keepdim=True)
    return torch.multinomial((shifted_logits / temperature).softmax(-1), 1)[:, 0]


if __name__ == "__main__":
    run_command(main)
