"""Build the report's tables. Groups share a table only if they were scored on the same data."""

import itertools
import shlex
import statistics
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

from common.files import to_file_name

from analyze.compare.groups import Group, Pairing, find_differing_fields, pair_with_baseline
from analyze.compare.runs import Run, make_score_key
from analyze.metrics import METRICS, Magnitude
from analyze.output.page import Section
from analyze.output.statistics import (
    Estimate,
    align_column_precision,
    apply_holm_correction,
    estimate_difference,
    estimate_geometric_mean,
    estimate_geometric_ratio,
    estimate_mean,
)
from analyze.output.tables import Table
from runs.code_version import describe_code_version

METRIC_LABELS = {"train/loss": "training loss", "val/loss": "val loss"}
METRIC_LABELS |= {key: metric.label for key, metric in METRICS.items()}
SUMMARY_COLUMNS = """group seeds diverged tokens key mean ci95 pairs difference difference_ci95
validation counted baseline geometric_mean geometric_mean_low geometric_mean_high ratio ratio_low
ratio_high p_value clear""".split()
HOLM_NOTE = "* is significant at 5% after Holm's correction within its column."
COST_LABELS = {
    "cost/parameters": "parameters",
    "cost/flops": "FLOPs",
    "cost/minutes": "training minutes",
}


@dataclass(frozen=True)
class Comparison:
    groups: list[Group]
    pairings: dict[Group, Pairing | None]


def compare_groups(selected: list[Group], groups: list[Group], baseline: str = "") -> Comparison:
    """Pair each group in `selected` with its baseline, which may be any of `groups`."""
    pairings = {group: pair_with_baseline(group, selected + groups, baseline) for group in selected}
    return Comparison(selected, pairings)


def get_metric_label(key: str) -> str:
    metric, _, block = key.partition("/L")
    if metric not in METRIC_LABELS:
        return COST_LABELS.get(key) or key.partition(" | ")[0]
    label = METRIC_LABELS[metric]
    return f"{label}, block {block.replace('/H', ', head ')}" if block else label


def has_log_scale(key: str) -> bool:
    return isinstance(METRICS.get(key.partition("/L")[0]), Magnitude)


def estimate_effects(pairings: dict[Group, Pairing], key: str) -> dict[Group, Estimate]:
    """Compare each group with its baseline on `key`, corrected for the number of `pairings`."""
    estimate = estimate_geometric_ratio if has_log_scale(key) else estimate_difference
    effects = [estimate(*pairing.get_values(key)) for pairing in pairings.values()]
    return dict(zip(pairings, apply_holm_correction(effects), strict=True))


def list_score_keys(runs: list[Run], eval_sets: Container[str] | None = None) -> list[str]:
    scores = [x for run in runs for x in run.scores if eval_sets is None or x.text in eval_sets]
    return list(dict.fromkeys(make_score_key(name, x.text) for x in scores for name in x.values))


def list_eval_sets(runs: list[Run], kind: str) -> list[str]:
    """Return the evaluation sets of `kind` by descending run count, then by first occurrence."""
    per_run = (dict.fromkeys(x.text for x in run.scores if x.kind == kind) for run in runs)
    return [eval_set for eval_set, _ in Counter(itertools.chain(*per_run)).most_common()]


def get_stress_file_stems(runs: list[Run]) -> dict[str, str]:
    """Map each stress-test evaluation set to a file stem that scoring another set leaves intact."""
    first, *others = list_eval_sets(runs, "stress") or [""]
    return {first: "stress"} | {eval_set: f"stress_{to_file_name(eval_set)}" for eval_set in others}


def build_score_sections(comparison: Comparison) -> Iterator[Section]:
    runs = [run for group in comparison.groups for run in group.runs]
    tables = [
        (stem, f"Loss added under stress, on {eval_set}", list_score_keys(runs, [eval_set]))
        for eval_set, stem in get_stress_file_stems(runs).items()
    ]
    tasks = list_eval_sets(runs, "benchmark")
    tables.append(("benchmarks", f"Benchmarks: {', '.join(tasks)}", list_score_keys(runs, tasks)))
    for stem, title, keys in tables:
        groups = [group for group in comparison.groups if any(map(group.get_values, keys))]
        yield from build_result_sections(replace(comparison, groups=groups), keys, stem, title)


def build_cost_section(groups: list[Group]) -> Iterator[Section]:
    table: list[list[Any]] = [["arm", *COST_LABELS.values()]]
    for group in groups:
        if all(costs := [group.get_values(key) for key in COST_LABELS]):
            parameters, flops, minutes = map(statistics.median, costs)
            table.append([group.label, f"{parameters:,.0f}", f"{flops:.2e}", float(minutes)])
    caption = (
        "Up to the token count at which each arm is compared. FLOPs use nanoGPT's formula. The "
        "time is the median over seeds, excluding compilation and evaluation."
    )
    if table[1:]:
        yield Section("Size and compute", caption, tables={"compute": table})


def iter_rescoring_notes(runs: list[Run]) -> Iterator[str]:
    """Yield a note for each run validated on other sequences than most runs on its dataset."""

    def format_flags(run: Run) -> str:
        fields = ("val_rows", "probe_rows", "val_sampling")
        return " ".join(f"--{name}={run.settings[name]}" for name in fields)

    for run in runs:
        fields = ("dataset", "block_size")
        peers = [x for x in runs if all(x.settings[name] == run.settings[name] for name in fields)]
        peers = [x for x in peers if x.config.val_sampling == "spread"] or peers
        ((common_flags, _),) = Counter(map(format_flags, peers)).most_common(1)
        if format_flags(run) != common_flags:
            yield (
                f"{run.name} was validated on different sequences. To evaluate its last "
                "checkpoint on the same ones, run: python train.py --init_from=resume "
                f"--out_dir={shlex.quote(str(run.directory))} {common_flags}"
            )


def build_result_sections(
    comparison: Comparison, keys: list[str], name: str = "summary", title: str = "Summary"
) -> Iterator[Section]:
    """Yield the means of `keys` and their differences from the baseline, per validation set."""
    validation_sets = list(dict.fromkeys(group.validation_set for group in comparison.groups))
    for number, validation_set in enumerate(validation_sets, 1):
        groups = [group for group in comparison.groups if group.validation_set == validation_set]
        stem = f"{name}_{number}" if len(validation_sets) > 1 else name
        heading = f"{title}, on {validation_set}" if len(validation_sets) > 1 else title
        yield Section(
            heading,
            f"The runs were validated on {validation_set}. Means over the finished seeds or, if "
            "there are none, over the unfinished ones, at the last evaluation that half of them "
            "have reached. A magnitude has its geometric mean. With two seeds or more, ± or the "
            "range is the 95% confidence interval.",
            tables={stem: build_summary_table(groups, keys)},
        )
        pairings = {group: pairing for group in groups if (pairing := comparison.pairings[group])}
        for group, pairing in pairings.items():
            if pairing.pairs and not any(pairing.get_values(key)[0] for key in keys):
                reason = "its baseline has none of these scores"
                pairings[group] = Pairing([], unpaired_reason=reason)
        paired = {group: pairing for group, pairing in pairings.items() if pairing.pairs}
        if not pairings:
            continue
        baselines = dict.fromkeys(x.baseline.arm for x in paired.values() if x.baseline)
        yield Section(
            f"{heading}: differences from the baseline, {' and '.join(baselines)}".rstrip(", "),
            "Arm minus baseline or, for a magnitude, arm over baseline, paired by seed at equal "
            "tokens and settings. With two seeds or more, ± or the range is the uncorrected 95% "
            "confidence interval by Student's t, on the logarithms for a ratio.",
            tables={f"{stem}_paired": build_paired_table(paired, keys)} if paired else {},
            notes=[
                f"{group.label} is not paired: {pairing.unpaired_reason}."
                for group, pairing in pairings.items()
                if pairing.unpaired_reason
            ]
            + ([HOLM_NOTE] if any(x.pairs[1:] for x in paired.values()) else []),
        )


def build_summary_table(groups: list[Group], keys: list[str]) -> Table:
    keys = [key for key in keys if any(group.get_values(key) for group in groups)]
    table: list[list[Any]] = [["arm", "seeds", "tokens", *map(get_metric_label, keys)]]
    for group in groups:
        seed_count = len(group.included_runs)
        means = []
        for key in keys:
            estimate = estimate_geometric_mean if has_log_scale(key) else estimate_mean
            means.append(mark_incomplete(estimate(group.get_values(key)), seed_count))
        tokens = "" if group.tokens is None else f"{group.tokens:,}"
        table.append([group.label, describe_seeds(group), tokens, *means])
    return align_column_precision(table)


def mark_incomplete(value: Estimate, seed_count: int) -> Estimate:
    """Return `value` set to display its sample size if that is less than `seed_count`."""
    return value._replace(show_n=value.n < seed_count)


def describe_seeds(group: Group) -> str:
    exclusions = Counter(
        "stopped short" if run in group.candidates else run.status
        for run in group.runs
        if run not in group.included_runs
    )
    details = "".join(f" ({count} {reason})" for reason, count in exclusions.items())
    return f"{len(group.runs)}{details}"


def build_paired_table(paired: dict[Group, Pairing], keys: list[str]) -> Table:
    keys = [key for key in keys if any(pairing.get_values(key)[0] for pairing in paired.values())]
    table: list[list[Any]] = [["arm", "against", "pairs", *map(get_metric_label, keys)]]
    columns = [estimate_effects(paired, key) for key in keys]
    for group, pairing in paired.items():
        assert pairing.baseline
        pair_count = len(pairing.pairs)
        deltas = [mark_incomplete(column[group], pair_count) for column in columns]
        baseline = pairing.baseline.label.partition(", ")[0]
        table.append([group.label, baseline, pair_count, *deltas])
    return align_column_precision(table)


def iter_summary_rows(comparison: Comparison, keys: list[str]) -> Iterator[list[Any]]:
    yield SUMMARY_COLUMNS
    keys = [key for key in keys if any(group.get_values(key) for group in comparison.groups)]
    pairings = {group: comparison.pairings[group] or Pairing([]) for group in comparison.groups}
    effects: dict[str, dict[Group, Estimate]] = {key: {} for key in keys}
    for validation_set, key in itertools.product({x.validation_set for x in pairings}, keys):
        one_table = {x: pairings[x] for x in pairings if x.validation_set == validation_set}
        effects[key] |= estimate_effects(one_table, key)
    for group, pairing in pairings.items():
        baseline = pairing.baseline and pairing.baseline.label
        metadata = [group.label, len(group.runs), group.count_runs("diverged"), group.tokens]
        for key in keys:
            values, effect = group.get_values(key), effects[key][group]
            mean, delta = estimate_mean(values), estimate_difference(*pairing.get_values(key))
            cells = [mean.mean, mean.margin, delta.n, delta.mean, delta.margin]
            log_cells = [*estimate_geometric_mean(values).interval, *effect.interval]
            yield [
                *(*metadata, key, *cells, group.validation_set, mean.n, baseline),
                *(log_cells if has_log_scale(key) else [None] * len(log_cells)),
                *(effect.p_value, effect.is_clear),
            ]


def build_runs_section(runs: list[Run]) -> Section:
    configs = [
        run.effective_config | {"dataset_fingerprint": run.info.dataset_fingerprint} for run in runs
    ]
    fields = [x for x in find_differing_fields(configs) if x not in ("out_dir", "wandb_run_name")]
    table: list[list[Any]] = [["run", "status", "step", "val loss", *fields, "code"]]
    for run, config in zip(runs, configs, strict=True):
        status = (
            run.status if run.diverged_at is None else f"diverged at {run.diverged_at:,} tokens"
        )
        cells = [run.name, status, run.records[-1]["iter"], run.last_evaluation["val/loss"]]
        table.append([*cells, *(str(config[field]) for field in fields), describe_code(run)])
    changed = [run for run in runs if len(run.info.code) > 1]
    notes = [f"The code changed while {run.name} trained: {describe_code(run)}." for run in changed]
    return Section(
        "Runs",
        "With every config field in which they differ.",
        tables={"runs": table},
        notes=[*notes, *iter_rescoring_notes(runs)],
    )


def describe_code(run: Run) -> str:
    first, *later = run.info.code
    changes = [
        f"from step {version['from_step']}, {describe_code_version(version)}" for version in later
    ]
    return "; ".join([describe_code_version(first), *changes])
