"""The disjoint calibration, validation and test sequences of a graft."""

import functools
from typing import Any, NamedTuple

from common.errors import UserError

import torch
from torch import Tensor

from analyze.inside.measure import compute_token_losses, make_batches, wrap_with_progress
from analyze.subject import Subject
from data.corpus import open_corpus
from data.evaluation_set import load_evaluation_set
from engine.loss import center_head
from engine.onednn_linear import apply_fast_linear
from model import GPT
from sample import generate

CALIBRATION_COUNT, VALIDATION_COUNT = 8, 16  # in sequences
SAMPLING_BATCH_SIZE = 48


class DataSplits(NamedTuple):
    """Sequences (N, T), each of which is BOS and a prefix of one document."""

    calibration: Tensor  # to find the BOS-specific neurons
    validation: Tensor  # to check the loss budget
    test: Tensor  # to report the effects
    source: str


def load_data_splits(subject: Subject, dataset: str, test_count: int, length: int) -> DataSplits:
    """Return sequences of `length` tokens from `dataset`, or sample them if `dataset` is empty."""
    split_sizes = [test_count, CALIBRATION_COUNT, VALIDATION_COUNT]
    count = sum(split_sizes)
    if dataset:
        sequences = load_document_prefixes(subject, dataset, count, length)
    else:
        torch.manual_seed(0)
        sizes = [min(SAMPLING_BATCH_SIZE, count - i) for i in range(0, count, SAMPLING_BATCH_SIZE)]
        sequences = torch.cat([sample_sequences(subject, size, length) for size in sizes])
    test, calibration, validation = sequences.split(split_sizes)
    return DataSplits(calibration, validation, test, dataset or "the model's own samples")


def load_document_prefixes(subject: Subject, dataset: str, count: int, length: int) -> Tensor:
    """Return `length` tokens of each of the first `count` validation documents that have as many.

    The token ids are those of the tokenizer of `subject`.
    """
    evaluation_set = load_evaluation_set(
        open_corpus(dataset), 4 * count, 2 * length, sampling="leading"
    )
    prefixes = [sequence[0, :length] for sequence in subject.encode_sequences(evaluation_set)]
    usable = [ids for ids in prefixes if len(ids) == length and subject.bos not in ids[1:]]
    if len(usable) < count:
        raise UserError(
            f"--dataset={dataset} has {len(usable)} single-document validation sequences of "
            f"{length} tokens, but {count} are required; lower --rows or --block_size, or omit "
            "--dataset"
        )
    return torch.stack(usable[:count])


def compute_sequence_losses(subject: Subject, input_ids: Tensor, label: str) -> list[float]:
    """Return the mean loss of each sequence, and show progress under `label`."""
    return [
        x.mean().item()
        for x in compute_token_losses(subject, wrap_with_progress(make_batches(input_ids), label))
    ]


def sample_sequences(subject: Subject, count: int, length: int) -> Tensor:
    """Sample (`count`, `length`) tokens at temperature 1, without ever ending the document."""
    model: Any = subject.model
    prompt = subject.tokens("").expand(count, 1)
    print(f"sampling {count} sequences of {length} tokens", flush=True)
    if not isinstance(model, GPT):
        sampling = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
        return model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=True,
            min_new_tokens=length - 1,
            max_new_tokens=length - 1,
            suppress_tokens=[subject.bos],
            **sampling,
        )
    if length > model.config.block_size:
        raise UserError(
            f"--block_size={length} exceeds the model's training length, {model.config.block_size}"
            ", so it cannot sample the sequences; lower --block_size, or pass --dataset"
        )
    non_bos_head = center_head(model.head[: subject.bos])
    head = functools.partial(apply_fast_linear, weight=non_bos_head)
    new_tokens = list(generate(model, head, prompt, length - 1, 1.0, 0))
    return torch.cat([prompt, torch.stack(new_tokens, dim=1)], dim=1)
