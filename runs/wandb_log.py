"""A copy of metrics.jsonl in wandb. No failure of wandb stops a run."""

import re
import uuid
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from common.files import read_json, write_json

from config.schema import Config
from engine.distributed import print_rank0
from runs.metrics_log import Record, get_sort_key, read_metrics
from runs.migrations import extract_upload_state
from runs.run_info import RUN_INFO_FILE, RunInfo

STATE_FILE = "wandb.json"
FINISH_TIMEOUT_SECONDS = 60  # for the last upload; the rest stays on disk for `wandb sync`
# The post's four curves. wandb orders panels and summaries by key, so copies of them sort first.
HEADLINE_KEYS = {
    "val/loss": "0_headline/1_val_loss",
    "resid/max_bos": "0_headline/2_max_activation_at_bos",
    "attn/bos": "0_headline/3_attention_to_bos",
    "mlp/w_out_norm_max": "0_headline/4_w_out_norm",
}
PER_BLOCK_KEY = re.compile(r".*/L\d+(/H\d+)?")
BOOKKEEPING_KEYS = ("iter", "is_evaluation", "val/rows", "val/spread")


@dataclass(frozen=True)
class UploadState:
    """The content of wandb.json: which records an offline wandb run already has."""

    run: str  # the id in config.json
    wandb_id: str = ""  # its replacement, if wandb rejected that id
    cursor: list[int] = field(default_factory=list)  # the sort key of the last record that it has
    is_complete: bool = False  # whether it also has every record after `cursor`


class WandbLogger:
    def __init__(self, run_directory: Path, info: RunInfo) -> None:
        """Load the upload state. Do this before config.json and metrics.jsonl are rewritten."""
        self.run_directory, self.info, self.state = run_directory, info, UploadState(info.id)
        self.run: Any = None
        if (path := run_directory / STATE_FILE).exists():
            stored = UploadState(**read_json(path))
        elif (path := run_directory / RUN_INFO_FILE).exists():
            stored = UploadState(**extract_upload_state(read_json(path)))
        else:
            stored = self.state
        if stored.run == info.id and stored != self.state:
            sort_keys = map(get_sort_key, read_metrics(run_directory)) if stored.is_complete else []
            self.save_state(wandb_id=stored.wandb_id, cursor=max([stored.cursor, *sort_keys]))
        self.cursor = self.state.cursor
        self.seen_keys: set[str] = set()

    def save_state(self, **changes: Any) -> None:
        self.state = replace(self.state, **changes)
        write_json(self.run_directory / STATE_FILE, asdict(self.state))

    def start(self) -> None:
        """Start or resume the wandb run, and send it the records that it lacks."""
        history = list(read_metrics(self.run_directory))
        current_id = self.state.wandb_id or self.info.id
        attempts = [(current_id, False), (current_id, True)]
        if history:  # a deleted run's id is rejected permanently, often just with a timeout
            attempts.insert(1, (uuid.uuid4().hex[:12], False))
        for run_id, force_offline in attempts:
            try:
                self.run = init_training_run(self.info, run_id, force_offline)
                break
            except Exception as error:
                print_rank0(f"wandb did not start run {run_id} ({type(error).__name__}: {error})")
        else:
            return
        if run_id != current_id:
            self.cursor = []
            self.save_state(wandb_id=run_id, cursor=[])
        elif not self.run.offline:  # only the server knows what reached it
            summary = self.run.summary
            self.cursor = [summary.get("iter", -1), summary.get("is_evaluation", 1)]
        for record in history:
            self.log(record)
        if self.run is not None and self.run.offline:
            self.save_state(is_complete=True)

    def log(self, record: Record) -> None:
        """Skip the steps that are repeated after a crash, which would make the curves go back."""
        if (sort_key := get_sort_key(record)) <= self.cursor:
            return
        values = record | {"is_evaluation": sort_key[1]}
        values |= {alias: record[key] for key, alias in HEADLINE_KEYS.items() if key in record}
        for key in values.keys() - self.seen_keys:
            if PER_BLOCK_KEY.fullmatch(key):
                self.try_call("define_metric", key, "tokens", hidden=True, summary="none")
            elif key in BOOKKEEPING_KEYS:  # a resumed run reads the first two from the summary
                self.try_call("define_metric", key, "tokens", hidden=True)
        self.seen_keys |= values.keys()
        if self.try_call("log", values):  # with no step=, since an offline resume restarts it
            self.cursor = sort_key

    def finish(self, exit_code: int) -> None:
        self.try_call("finish", exit_code)

    def try_call(self, method: str, *args: Any, **kwargs: Any) -> bool:
        """Call `method` of the wandb run and return whether it succeeded. A failure disables it."""
        try:
            if self.run is not None:
                getattr(self.run, method)(*args, **kwargs)
        except Exception as error:
            print_rank0(
                f"wandb failed ({type(error).__name__}: {error}); metrics.jsonl is complete"
            )
            if self.run.offline:
                self.save_state(cursor=self.cursor, is_complete=False)
            self.run = None
        return self.run is not None


def get_wandb_group(cfg: Config) -> str:
    return cfg.wandb_group or Path(cfg.dataset).name


def init_training_run(info: RunInfo, run_id: str, offline: bool) -> Any:
    cfg = info.config
    metadata = {"job_type": info.arm, "name": cfg.wandb_run_name}
    config = asdict(cfg) | {"arm": info.arm}
    group = get_wandb_group(cfg)
    run = start_wandb_run(run_id, cfg.wandb_project, group, offline, config=config, **metadata)
    run.define_metric("tokens", hidden=True)
    run.define_metric("*", step_metric="tokens")
    return run


def start_wandb_run(
    run_id: str, project: str, group: str, offline: bool = False, **options: Any
) -> Any:
    """Start or resume a run, offline if nobody is logged in.

    Its files go to ./wandb or WANDB_DIR, so a run directory is safe to share.
    """
    import wandb

    if not offline and wandb.setup().settings.mode == "online":
        offline = not wandb.login(prompt=False, verify=False)
    return wandb.init(
        id=run_id,
        resume="allow",
        mode="offline" if offline else None,
        project=project,
        group=group,
        allow_val_change=True,
        settings=wandb.Settings(finish_timeout=FINISH_TIMEOUT_SECONDS),
        **options,
    )
