import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import torch

import train
from analyze.compare.groups import group_runs
from analyze.compare.results import compare_groups, iter_summary_rows
from analyze.compare.runs import load_runs
from config.parse import list_masked_arms, parse_config
from engine.loss import compute_training_loss
from model import GPT, GPTConfig

ROOT = Path(__file__).parents[1]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BOS = 64
RELEASED = ROOT / "tests/released"  # one directory of output files per release
# Each arm's config files. A packaged mechanism is added to every test parametrized over ARMS.
ARMS = {name: [name] for name in ["baseline", *list_masked_arms()]}
ARMS |= {f"{name} llama": [name, "llama"] for name in ARMS}
ARMS["as_published"] = ["bos_override", "as_published"]
# A toy run that takes under a second. Each sequence contains more than one document.
TINY = """toy --n_layer=2 --n_head=2 --n_embd=32 --block_size=96 --batch_size=3 --max_iters=10
--gradient_accumulation_steps=2 --warmup_iters=2 --eval_interval=5 --eval_iters=3 --probe_rows=2
--log_interval=1""".split()
COMMANDS = """train sample data.prepare analyze.report analyze.figures analyze.evaluate tools.sweep
tools.graft tools.graft.compare tools.bench tools.export tools.gpu_check tools.demo""".split()
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def make_model_config(arm, **overrides):
    config = parse_config(ARMS[arm]).to_model_config(GPTConfig(vocab_size=BOS + 1, bos_token=BOS))
    shape = {"block_size": 600, "n_layer": 2, "n_head": 2, "n_embd": 32, "bias": True}
    return dataclasses.replace(config, **shape | overrides)


def make_random_model(arm, **overrides):
    """Return a model with every parameter perturbed, so that each affects the output."""
    model = GPT(make_model_config(arm, **overrides))
    with torch.no_grad():
        for p in model.parameters():
            p.add_(0.2 * torch.randn_like(p))
    return model.eval()


def save_tiny_hf_model(family, directory, **overrides):
    """Save a random model of `family`, and a byte-level tokenizer that adds no BOS."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocab = {x: i for i, x in enumerate(["<sep>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    backend = Tokenizer(models.BPE(vocab, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<sep>")
    tokenizer.save_pretrained(directory)

    shape = {"num_hidden_layers": 3, "num_attention_heads": 4, "hidden_size": 32}
    shape |= {"intermediate_size": 48, "vocab_size": 264, "max_position_embeddings": 256}
    shape |= {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
    if family != "gpt_neox":
        shape |= {"num_key_value_heads": 2, "head_dim": 8}
    if family == "gemma3":  # multimodal
        vision = {"num_hidden_layers": 1, "hidden_size": 12, "intermediate_size": 8}
        vision["image_size"] = 32
        shape = {"text_config": shape, "vision_config": vision, "mm_tokens_per_image": 4}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **shape | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for p in model.parameters():
        p.data += 0.2 * torch.randn_like(p)
    model.save_pretrained(directory)
    return str(directory)


def write_mock_run(
    parent, arm, seed, losses, *flags, train_losses=None, fingerprint="f", metrics=None
):
    """Write a run directory under `parent`, with `losses` as the validation loss of each step.

    `metrics` are added to every evaluation.
    """
    cfg = parse_config([arm, "toy", f"--seed={seed}", f"--max_iters={len(losses) - 1}", *flags])
    directory = parent / "-".join([arm, str(seed), *flags])
    directory.mkdir()
    info = {"format": 1, "arm": arm, "config": asdict(cfg), "dataset_fingerprint": fingerprint}
    (directory / "config.json").write_text(json.dumps(info))
    with (directory / "metrics.jsonl").open("w") as file:
        for step, (loss, train_loss) in enumerate(zip(losses, train_losses or losses, strict=True)):
            evaluation = {"val/loss": loss, "val/rows": 9} | (metrics or {})
            for record in (evaluation, {"train/loss": train_loss}):
                print(json.dumps({"iter": step, "tokens": 100 * step} | record), file=file)
    return directory


def read_summary(*directories, key="val/loss"):
    """Return summary.csv's row for the metric `key`, by group name."""
    groups = group_runs(load_runs(list(map(str, directories))))
    header, *rows = iter_summary_rows(compare_groups(groups, groups), [key])
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def make_packed_batch(length, *layouts):
    """Return one random sequence for each of `layouts`, a list of BOS positions."""
    batch = torch.randint(BOS, (len(layouts), length))
    for sequence, starts in zip(batch, layouts, strict=True):
        sequence[[int(start) for start in starts if start < length]] = BOS
    return batch


def run_tiny(directory, *flags, arm="bos_override"):
    train.main([arm, *TINY, f"--out_dir={directory}", *flags])
    return directory


def compute_fused_loss(model, batch, kernel="sdpa", chunk=250, loss_fn=compute_training_loss):
    grad_scale = model.head.new_tensor(2.0)
    return loss_fn(model, batch, model.mask(batch[:, :-1], kernel), chunk, grad_scale)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_metrics(directory, key=None):
    """Return a run's records without timings and null values, or only the values of `key`."""
    records = map(json.loads, (directory / "metrics.jsonl").read_text().splitlines())
    timings = ("tokens_per_sec", "mfu")
    records = [{k: v for k, v in x.items() if k not in timings and v is not None} for x in records]
    return records if key is None else [record[key] for record in records if key in record]


def list_saved_steps(directory):
    return sorted(int(path.stem[5:]) for path in directory.glob("ckpt_*.pt"))


def load_last_weights(directory):
    return torch.load(max(directory.glob("ckpt_*.pt")), weights_only=True)["model"]


def assert_same_run(a, b):
    assert read_metrics(a) == read_metrics(b)
    torch.testing.assert_close(load_last_weights(a), load_last_weights(b), rtol=0, atol=0)


@contextmanager
def start_process(*command, log, **popen_options):
    """Start a single-threaded process, and kill its process group on exit."""
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    with open(log, "a") as file:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=ROOT,
            stdout=file,
            stderr=file,
            env=env,
            start_new_session=True,
            **popen_options,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_process(*command, log, timeout=300):
    with start_process(*command, log=log) as process:
        assert process.wait(timeout) == 0, Path(log).read_text()


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(0.005)


def count_records(directory):
    path = directory / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


class Fork:
    """A copy of the source tree that a test can edit and run."""

    def __init__(self, directory):
        self.directory = directory
        for name in ("common", "config", "engine", "runs", "data/prepare", "analyze", "tools"):
            shutil.copytree(ROOT / name, directory / name)
        for path in [*ROOT.glob("*.py"), *ROOT.glob("data/*.py")]:
            shutil.copy(path, directory / path.relative_to(ROOT))

    def edit(self, name, old, new):
        text = (self.directory / name).read_text()
        assert text.count(old) == 1, old
        (self.directory / name).write_text(text.replace(old, new))

    def run(self, *args, status=0):
        command = [sys.executable, *map(str, args)]
        env = os.environ | {"PYTHONPATH": str(self.directory)}
        result = subprocess.run(
            command, cwd=self.directory, env=env, capture_output=True, text=True
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr
