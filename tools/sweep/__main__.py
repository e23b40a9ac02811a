"""Run a grid of arms x seeds x config values on the free GPUs or cores."""

import ctypes
import itertools
import os
import shlex
import signal
import statistics
import subprocess
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from common.cli import Positive, parse_known_options
from common.errors import UserError, disable_interrupt_traceback, run_command
from common.launcher import get_child_environment
from common.lock import lock_directory, wait_until_unlocked

if __name__ == "__main__":
    disable_interrupt_traceback()  # before the slow imports

from tqdm import tqdm

from data.corpus import open_corpus
from engine.progress import estimate_seconds_left
from tools.sweep.jobs import Job, plan_jobs
from tools.sweep.resources import Allocation, allocate_resources

PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>


@dataclass(frozen=True)
class Options:
    """Run a grid of experiments. Repeat the command to resume the unfinished runs.

    usage: python -m tools.sweep [OVERLAY ...] --arms=A,B --seeds=1,2,3 [--key=value,value ...]

    Any config field of train.py is accepted. A field with several values is an axis of the grid,
    as is a comma-separated list of overlays. --init_from=SWEEP continues each run of that sweep.
    """

    arms: str = ""  # config files, by name or path (default: the control and every mechanism)
    seeds: str = ""  # seeds to run for each arm (default: 1,2,3)
    out_dir: str = "out/sweep"  # contains each run's directory and log; names the wandb group
    jobs: Positive | None = None  # concurrent runs (default: as many as free GPUs or cores allow)
    gpus_per_run: Positive = 1  # ranks in each run
    runs_per_gpu: Positive = 1  # concurrent runs on each GPU, for models too small to saturate it
    status_seconds: Positive = 15  # interval between progress reports
    print_commands: bool = False  # print each run's command for a scheduler, instead of running it


class RunningJob(NamedTuple):
    job: Job
    allocation: Allocation
    process: subprocess.Popen[bytes]
    initial_metrics_mtime: int  # of metrics.jsonl, before the process started


def main(argv: list[str]) -> None:
    if run_directories := run_sweep(argv):
        sweep_directory = shlex.quote(str(run_directories[0].parent))
        print(f"compare the runs with: python -m analyze.report {sweep_directory}")


def run_sweep(argv: list[str]) -> list[Path]:
    """Run every job until it finishes or diverges, and return the run directories."""
    overlays, options, flags = parse_known_options(Options, argv)
    if "WANDB_SWEEP_ID" in os.environ:
        raise UserError(
            "a trial of `wandb agent` (WANDB_SWEEP_ID) is one run, and this command starts "
            "several; set the wandb sweep's program to train.py"
        )
    seed_list = flags.pop("seed", options.seeds)
    arms, seeds = (text.split(",") if text else [] for text in (options.arms, seed_list))
    jobs = plan_jobs(Path(options.out_dir), arms, seeds, overlays, flags)
    if options.print_commands:
        print("\n".join(shlex.join(job.build_command(options.gpus_per_run)) for job in jobs))
        return []
    datasets = {job.cfg.dataset for job in jobs}
    fingerprints = {dataset: open_corpus(dataset).fingerprint for dataset in datasets}
    with lock_directory(Path(options.out_dir).expanduser()):
        outcomes = {
            job: outcome
            for job in jobs
            if (outcome := job.get_previous_outcome(fingerprints[job.cfg.dataset]))
        }
        if pending := [job for job in jobs if job not in outcomes]:
            available = allocate_resources(
                jobs[0].cfg.device, options.gpus_per_run, options.jobs, options.runs_per_gpu
            )
            allocations = list(itertools.islice(available, len(pending)))
            print(
                f"{len(pending)} of {len(jobs)} runs pending, {len(allocations)} at a time",
                flush=True,
            )
            outcomes |= run_jobs(pending, allocations, options)
    counts = Counter(outcomes.values())
    print(", ".join(f"{counts[name]} {name}" for name in ("finished", "diverged", "failed")))
    if failed_jobs := [job for job, outcome in outcomes.items() if outcome == "failed"]:
        log_path = failed_jobs[0].log_path
        last_log_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
        raise UserError(
            f"{len(failed_jobs)} of {len(jobs)} runs failed. {log_path} ends with: {last_log_line}"
        )
    return [job.run_directory for job in jobs]


def run_jobs(jobs: list[Job], allocations: list[Allocation], options: Options) -> dict[Job, str]:
    """Run each of `jobs` when one of `allocations` is free, and return their outcomes."""
    outcomes: dict[Job, str] = {}
    running: list[RunningJob] = []
    pending, last_status_time = list(jobs), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while pending or running:
            while pending and allocations:
                running.append(start_job(pending.pop(0), allocations.pop(0), options.gpus_per_run))
            time.sleep(0.2)
            for run in [run for run in running if run.process.poll() is not None]:
                running.remove(run)
                allocations.append(run.allocation)
                wrote_metrics = run.job.get_metrics_mtime() != run.initial_metrics_mtime
                outcome = run.job.record_outcome(run.process.returncode, wrote_metrics)
                outcomes[run.job] = outcome
                print(f"[{len(outcomes)}/{len(jobs)}] {outcome}: {run.job.log_path}", flush=True)
            if running and time.monotonic() > last_status_time + options.status_seconds:
                print(format_status([run.job for run in running], pending), flush=True)
                last_status_time = time.monotonic()
    finally:  # if the sweep is interrupted, each run saves a checkpoint and exits
        for run in running:
            run.process.terminate()
        for run in running:
            run.process.wait()
    return outcomes


def start_job(job: Job, allocation: Allocation, world_size: int) -> RunningJob:
    # A killed sweep's run may still be saving its checkpoint.
    wait_until_unlocked(job.run_directory)
    metrics_mtime = job.get_metrics_mtime()
    with job.log_path.open("ab") as log_file:
        process = subprocess.Popen(
            job.build_command(world_size),
            stdout=log_file,
            stderr=log_file,
            env=get_child_environment() | allocation | {"TQDM_DISABLE": "1"},
            preexec_fn=set_parent_death_signal,
        )
    return RunningJob(job, allocation, process, metrics_mtime)


def set_parent_death_signal() -> None:
    """Make Linux send this process SIGTERM when the sweep exits, even after SIGKILL."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGTERM))


def format_status(running: list[Job], pending: list[Job]) -> str:
    """Return each running job's step and loss, and the remaining time at current throughput."""
    lines, throughputs, remaining_seconds = [], [], []
    for job in running:
        name = job.run_directory.name
        records = [record for record in job.read_recent_metrics() if record.get("tokens_per_sec")]
        if not records:
            lines.append(f"  {name}: starting")
            continue
        step, loss = records[-1]["iter"], records[-1]["train/loss"]
        lines.append(f"  {name}: step {step} of {job.cfg.max_iters}, loss {loss:.4f}")
        if step > 1:  # the first step includes compilation
            samples = [record["tokens_per_sec"] for record in records if record["iter"] > 1]
            throughputs.append(statistics.median(samples))
            remaining_seconds.append(estimate_seconds_left(job.cfg, step, throughputs[-1]))
            lines[-1] += f", {tqdm.format_interval(remaining_seconds[-1])} left"
    summary = f"{len(running)} running, {len(pending)} waiting"
    if len(throughputs) < len(running):
        return "\n".join([summary, *lines])
    for job in pending:  # each takes the allocation that becomes free first
        index = remaining_seconds.index(min(remaining_seconds))
        remaining_seconds[index] += estimate_seconds_left(job.cfg, 0, statistics.fmean(throughputs))
    summary += f", about {tqdm.format_interval(max(remaining_seconds))} of training left"
    return "\n".join([summary, *lines])


if __name__ == "__main__":
    run_command(main)
