"""Run lm-evaluation-harness tasks on a subject, with exactly one BOS prefixed to each input."""

import hashlib
import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any

from common.errors import UserError, format_suggestion

import torch
from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from analyze.inside.measure import TOKENS_PER_BATCH, wrap_with_progress
from analyze.subject import Subject
from runs.scores import Score

Tokens = list[int]


def build_task_manager(task_names: list[str], include_path: str) -> TaskManager:
    directory = Path(include_path).expanduser()
    if include_path and not directory.is_dir():
        raise UserError(f"--include_path={include_path} is not a directory")
    if include_path:  # indexing lm-eval's thousands of built-in tasks takes seconds
        custom_manager = TaskManager(include_path=str(directory), include_defaults=False)
        if set(task_names) <= set(custom_manager.all_tasks):
            return custom_manager
    manager = TaskManager(include_path=str(directory) if include_path else None)
    for name in task_names:
        if name not in manager.all_tasks:
            hint = format_suggestion(name, manager.all_tasks)
            raise UserError(f"--tasks: lm-eval has no task '{name}'; {hint}")
    return manager


def run_benchmarks(subject: Subject, task_names: list[Any], manager: TaskManager) -> list[Score]:
    if subject.is_toy:
        raise UserError("--tasks requires a text model, but this one was trained on the toy task")
    output: Any = simple_evaluate(
        SubjectLM(subject), tasks=task_names, task_manager=manager, bootstrap_iters=0
    )
    scores = []
    for task, results in output["results"].items():
        all_samples = itertools.chain(*output["samples"].values())  # used for a task group
        samples = output["samples"].get(task) or list(all_samples)
        hashes = sorted(x["doc_hash"] + repr(x["arguments"]) + x["target_hash"] for x in samples)
        digest = hashlib.sha256("".join(hashes).encode()).hexdigest()[:6]
        values = {
            f"{task} {key.removesuffix(',none')}": float(value)
            for key, value in results.items()
            if "," in key and "_stderr" not in key
        }
        scores.append(Score("benchmark", f"{task} ({digest})", values))
    return scores


class SubjectLM(TemplateLM):
    """An lm-eval adapter, with the same windows that lm-eval uses for the model's export."""

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.subject = subject
        # The prefixed BOS takes one of the learned positions.
        self.max_length = subject.block_size if subject.has_rope else subject.block_size - 1

    @property
    def eot_token_id(self) -> int:
        return self.subject.bos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> Tokens:
        return list(map(int, self.subject.encode(string)))

    def _encode_pair(self, context: str, continuation: str) -> tuple[Tokens, Tokens]:
        """Encode the two separately if a token would span them, which lm-eval would not score."""
        context_ids, continuation_ids = super()._encode_pair(context, continuation)
        if context_ids + continuation_ids != self.tok_encode(text := context + continuation):
            continuation_ids = self.tok_encode(text[len(context.rstrip()) :])
        return context_ids, continuation_ids

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> list[str]:
        raise UserError(
            f"{requests[0].task_name} generates text, but --tasks supports only log-likelihood "
            "tasks; run lm_eval on the output directory of tools.export"
        )

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = False) -> list[float]:
        bos, length = self.subject.bos, self.max_length
        documents = [
            list(get_rolling_token_windows(self.tok_encode(request.args[0]), bos, length, 1))
            for request in requests
        ]
        windows = [(None, *make_disjoint_window(x)) for document in documents for x in document]
        scores = iter(self._loglikelihood_tokens(windows))
        return [sum(next(scores)[0] for _ in document) for document in documents]

    @torch.no_grad()
    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        request_indices = defaultdict(list)  # by input sequence, which single-token choices share
        for i, (_texts, context, target) in enumerate(requests):
            if not 0 < len(target) <= self.max_length:
                raise UserError(
                    f"a continuation has {len(target)} tokens, and this model can score 1 to "
                    f"{self.max_length}; correct its task, or remove it from --tasks"
                )
            window = (context + target)[-self.max_length - 1 : -1]
            without_bos = itertools.dropwhile(lambda token: token == self.subject.bos, window)
            request_indices[self.subject.bos, *without_bos].append(i)

        results = [(0.0, True)] * len(requests)
        for batch in wrap_with_progress(group_by_length(list(request_indices)), "benchmarks"):
            padded = [[*sequence, *[0] * (len(batch[0]) - len(sequence))] for sequence in batch]
            batch_logits = self.subject.logits(torch.tensor(padded, device=self.subject.device))
            for sequence, logits in zip(batch, batch_logits, strict=True):
                T = len(sequence)
                for i in request_indices[sequence]:
                    target = torch.tensor(requests[i][2], dtype=torch.long, device=logits.device)
                    log_probs = logits[T - len(target) : T].float().log_softmax(-1)
                    log_likelihood = log_probs.gather(1, target[:, None]).sum().item()
                    results[i] = log_likelihood, torch.equal(log_probs.argmax(-1), target)
        return results


def group_by_length(sequences: list[Any]) -> list[Any]:
    """Return batches of `sequences` of similar length, with the longest first in each batch."""
    batches: list[list[Any]] = []
    for sequence in sorted(sequences, key=len, reverse=True):
        if not batches or len(batches[-1][0]) * (len(batches[-1]) + 1) > TOKENS_PER_BATCH:
            batches.append([])
        batches[-1].append(sequence)
    return batches
