"""Group runs over their seeds, and pair each group with a baseline."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from common.errors import UserError, format_suggestion
from common.files import to_file_name

from analyze.compare.runs import Run
from config.arms import CONTROL, get_arm_sort_key, get_mechanisms

BASELINE_ARMS = (CONTROL, "pretrained_baseline", "baseline")  # in order of preference


@dataclass(frozen=True, eq=False)
class Group:
    """Runs that differ only in their seed."""

    label: str  # the arm or its --arms label, followed by the settings that distinguish the group
    arm: str
    settings: dict[str, Any]
    runs: list[Run]

    def is_from_config_file(self, name: str) -> bool:
        """Return whether its run directories were named after the config file `name`."""
        prefix = f"{to_file_name(Path(name).name.removesuffix('.py'))}-"
        return Path(self.runs[0].config.out_dir).name.startswith(prefix)

    @functools.cached_property
    def tokens(self) -> int | None:
        """The token count to compare at: the last evaluation that half of `candidates` reached."""
        run_counts = Counter(tokens for run in self.candidates for tokens in run.evaluations)
        shared = [tokens for tokens, n in run_counts.items() if 2 * n >= len(self.candidates)]
        return max(shared, default=0) or max(run_counts, default=None)

    @functools.cached_property
    def candidates(self) -> list[Run]:
        """The finished runs or, if there are none, the unfinished runs."""
        finished = [run for run in self.runs if run.status == "finished"]
        return finished or [run for run in self.runs if run.status == "unfinished"]

    @functools.cached_property
    def included_runs(self) -> list[Run]:
        """The runs included in the group's means."""
        return [run for run in self.candidates if self.tokens in run.evaluations]

    @property
    def validation_set(self) -> str:
        """A description of the validation set. Losses are comparable only if it is equal."""
        return describe_validation_set(self.runs[0])

    def count_runs(self, status: str) -> int:
        return sum(run.status == status for run in self.runs)

    def get_values(self, key: str) -> list[float]:
        values = [run.get_value(key, self.tokens or 0) for run in self.included_runs]
        return [value for value in values if value is not None]


@dataclass(frozen=True)
class Pairing:
    """A group's (run, baseline run) pairs, matched by seed, or the reason that it has none."""

    pairs: list[tuple[Run, Run]]
    tokens: int = 0
    unpaired_reason: str = ""
    baseline: Group | None = None

    def get_values(self, key: str) -> tuple[list[float], list[float]]:
        """Return the group's and the baseline's values of `key`, for pairs in which both exist."""
        value_pairs = [[run.get_value(key, self.tokens) for run in pair] for pair in self.pairs]
        complete = [(x, y) for x, y in value_pairs if x is not None and y is not None]
        return [x for x, _ in complete], [y for _, y in complete]


def describe_validation_set(run: Run) -> str:
    """Return the value of summary.csv's `validation` column for `run`."""
    sequence_count, block_size = run.last_evaluation["val/rows"], run.config.block_size
    sampling = "spread over" if run.config.val_sampling == "spread" else "from"
    return f"{sequence_count:,} rows of {block_size:,} tokens {sampling} {format_dataset_name(run)}"


def format_dataset_name(run: Run) -> str:
    return f"{Path(run.config.dataset).name} ({run.info.dataset_fingerprint[:6]})"


def find_differing_fields(configs: list[dict[str, Any]]) -> list[str]:
    first = configs[0]
    return [field for field in first if any(other.get(field) != first[field] for other in configs)]


def find_varying_fields(
    runs: list[Run], grouping_key: Callable[[Run], Any], get_fields: Callable[[Run], dict[str, Any]]
) -> set[str]:
    """Return the fields of `get_fields(run)` that differ among runs with equal `grouping_key`."""
    configs_by_key = defaultdict(list)
    for run in runs:
        configs_by_key[repr(grouping_key(run))].append(get_fields(run))
    return set().union(*map(find_differing_fields, configs_by_key.values()))


def group_runs(runs: list[Run]) -> list[Group]:
    # A field outside Run.settings, such as max_iters, separates groups if nothing else was swept.
    swept_fields = find_varying_fields(
        runs,
        lambda run: (run.info.arm, run.config.seed, run.settings),
        lambda run: run.effective_config,
    )
    swept_fields -= {"out_dir", "wandb_run_name", "wandb_group", "dataset", "init_from"}
    settings = {
        run: run.settings | {field: run.effective_config[field] for field in sorted(swept_fields)}
        for run in runs
    }
    runs_by_key: dict[tuple[str, str, Path | None], list[Run]] = defaultdict(list)
    for run in runs:
        key = run.info.arm, repr(settings[run])
        # A duplicate seed is not an independent sample, so it forms a separate group.
        is_duplicate = any(x.config.seed == run.config.seed for x in runs_by_key[*key, None])
        runs_by_key[*key, run.directory if is_duplicate else None].append(run)

    label_fields = find_varying_fields(runs, lambda run: run.info.arm, settings.__getitem__)
    label_fields |= set(find_differing_fields(list(settings.values()))) & {"dataset"}
    groups = []
    for (arm, _, duplicate_directory), members in runs_by_key.items():
        values = settings[members[0]] | {"dataset": format_dataset_name(members[0])}
        parts = [arm, *(f"{field}={values[field]}" for field in values if field in label_fields)]
        if duplicate_directory:
            parts.append(members[0].name)
        groups.append(Group(", ".join(parts), arm, settings[members[0]], members))
    return sorted(groups, key=get_group_sort_key)


def get_group_sort_key(group: Group) -> Any:
    config = group.runs[0].config
    model_size = config.n_layer * config.n_embd**2
    return get_arm_sort_key(config), group.arm, model_size, config.learning_rate, config.muon_lr


def select_groups(groups: list[Group], arms: str) -> list[Group]:
    """Return the groups that `arms` ("ARM,ARM:LABEL,...") names, in its order, with its labels."""
    selected = []
    for arm, _, label in (item.partition(":") for item in re.split(r"(?<!\\),", arms)):
        for group in get_arm_groups(arm.strip(), groups):
            full_label = label.replace(r"\,", ",") + group.label.removeprefix(group.arm)
            selected.append(replace(group, label=full_label) if label else group)
    return selected


def get_arm_groups(arm: str, groups: list[Group]) -> list[Group]:
    """Return the groups of `arm`, or else of that config file. Raise if there are none."""
    matches = [group for group in groups if group.arm == arm]
    if not (matches := matches or [group for group in groups if group.is_from_config_file(arm)]):
        arms = list(dict.fromkeys(group.arm for group in groups))
        raise UserError(
            f"no run has the arm '{arm}' (available: {', '.join(arms)}); "
            f"{format_suggestion(arm, arms)}"
        )
    return matches


def pair_with_baseline(group: Group, groups: list[Group], baseline: str = "") -> Pairing | None:
    """Pair `group` with the baseline that has the same settings. Return None for that baseline."""
    baseline_groups = [other for arm in BASELINE_ARMS for other in groups if other.arm == arm]
    if baseline:
        baseline_groups = get_arm_groups(baseline, groups)
    if not baseline_groups:
        return Pairing([], unpaired_reason="there is no baseline among the runs")
    # Two baselines differ in doc_mask. A mechanism needs a baseline with the same doc_mask.
    ignore_doc_mask = baseline or not get_mechanisms(group.runs[0].config)

    def find_mismatches(other: Group) -> list[str]:
        fields = find_differing_fields([group.settings, other.settings])
        return [field for field in fields if field != "doc_mask" or not ignore_doc_mask]

    nearest = min(baseline_groups, key=lambda other: len(find_mismatches(other)))
    if nearest.runs is group.runs:
        return None
    if fields := find_mismatches(nearest):
        details = "; ".join(
            f"{field} is {group.settings[field]}, not {nearest.settings[field]}" for field in fields
        )
        return Pairing([], unpaired_reason=f"compared with {nearest.label}, its {details}")
    if group.tokens is None:
        return Pairing([], unpaired_reason="all its runs diverged")
    if group.tokens == 0 and not all(run.config.is_finished_at(0) for run in group.included_runs):
        return Pairing([], unpaired_reason="it has not been evaluated since training started")
    by_seed = {
        run.config.seed: run for run in nearest.candidates if group.tokens in run.evaluations
    }
    pairs = [
        (run, by_seed[run.config.seed]) for run in group.included_runs if run.config.seed in by_seed
    ]
    if not pairs:
        reason = f"{nearest.label} has no valid run with a matching seed at {group.tokens:,} tokens"
        return Pairing([], unpaired_reason=reason)
    return Pairing(pairs, group.tokens, baseline=nearest)
