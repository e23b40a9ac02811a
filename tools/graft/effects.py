"""The effects of a graft, measured before and after on the same sequences, and their tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.files import check_format, read_json

from analyze.inside.measure import Losses, measure_model
from analyze.inside.outliers import Outlier
from analyze.inside.stress import StressInputs
from analyze.metrics import METRICS
from analyze.output.statistics import Estimate, estimate_difference, estimate_mean, estimate_ratio
from analyze.output.tables import Table
from analyze.subject import Subject
from runs.huggingface import EXPORT_FORMAT_VERSION
from runs.migrations import upgrade_graft_effects
from tools.graft.pruning import Neuron

REPORTED_METRICS = """resid/max_bos resid/max_other resid/spike_bos resid/spike_other mlp/max_bos
attn/bos""".split()


@dataclass(frozen=True)
class Scores:
    """The measurements of one model."""

    loss: list[float]  # per sequence
    under: dict[str, list[float]]  # the per-sequence losses under each stress condition
    metrics: dict[str, float]
    outliers: list[Outlier]  # at non-BOS positions


@dataclass(frozen=True)
class Effects:
    """The content of graft.json. The field names here and in `Scores` are its stored keys."""

    model: str
    text: str  # a description of the test sequences
    before: Scores
    after: Scores
    without_override: list[float]  # the per-sequence losses after pruning alone
    deleted: list[Neuron]  # the pruned neurons
    kept: list[Neuron]  # also BOS-specific, but pruning them would exceed the loss budget

    def compute_loss_increase(self, losses: Sequence[float]) -> Estimate:
        """Return the paired difference between `losses` and the original model's losses."""
        return estimate_difference(losses, self.before.loss)

    def compute_loss_reduction(self, condition: str) -> Estimate:
        """Return the original model's loss minus the graft's, both under `condition`."""
        return estimate_difference(self.before.under[condition], self.after.under[condition])

    def compute_recovery_percent(self, condition: str) -> Estimate | None:
        """Return the gain as a percentage of the loss degradation under `condition`.

        Return None unless both differ significantly from zero.
        """
        before, after = self.before.under[condition], self.after.under[condition]
        gain, degradation = (
            self.compute_loss_reduction(condition),
            self.compute_loss_increase(before),
        )
        if not (gain.is_significant and degradation.is_significant):
            return None
        gains = [100 * (x - y) for x, y in zip(before, after, strict=True)]
        return estimate_ratio(gains, [x - y for x, y in zip(before, self.before.loss, strict=True)])


def read_effects(directory: Path) -> Effects:
    stored = upgrade_graft_effects(read_json(directory / "graft.json"))
    check_format(stored.pop("format"), EXPORT_FORMAT_VERSION, directory / "graft.json")
    for key in ("before", "after"):
        outliers = [Outlier(**outlier) for outlier in stored[key]["outliers"]]
        stored[key] = Scores(**stored[key] | {"outliers": outliers})
    for key in ("deleted", "kept"):
        stored[key] = [Neuron(**neuron) for neuron in stored[key]]
    return Effects(**stored)


def compute_scores(subject: Subject, inputs: StressInputs, conditions: list[str]) -> Scores:
    def average_per_sequence(losses: Losses) -> list[float]:
        return [sequence_losses.mean().item() for sequence_losses in losses]

    result = measure_model(subject, inputs, conditions)
    by_condition = {
        name: average_per_sequence(losses) for name, losses in result.condition_losses.items()
    }
    outliers = [outlier for outlier in result.outliers if outlier.token != "BOS"]
    return Scores(
        average_per_sequence(result.clean_losses), by_condition, result.metrics, outliers[:3]
    )


def build_effects_table(effects: Effects) -> Table:
    before, after = effects.before, effects.after
    table: list[list[Any]] = [
        ["", "before", "after"],
        ["loss", estimate_mean(before.loss).mean, estimate_mean(after.loss).mean],
        *(
            [METRICS[key].label, before.metrics[key], after.metrics[key]]
            for key in REPORTED_METRICS
        ),
        [
            f"loss increase from pruning {len(effects.deleted)} neurons",
            effects.compute_loss_increase(effects.without_override),
            effects.compute_loss_increase(after.loss),
        ],
    ]
    for rank, pair in enumerate(zip(before.outliers, after.outliers, strict=False), 1):
        cells = [f"{x.peak:,.0f} at {x.token}, block {x.block}, dim {x.dim}" for x in pair]
        table.append([f"non-BOS outlier {rank}", *cells])
    return table


def build_conditions_table(effects: Effects) -> Table:
    rows = [
        [
            condition,
            effects.compute_loss_increase(losses_before),
            effects.compute_loss_increase(effects.after.under[condition]),
            effects.compute_loss_reduction(condition),
            effects.compute_recovery_percent(condition),
        ]
        for condition, losses_before in effects.before.under.items()
    ]
    return [["loss increase under", "before", "after", "gain", "% recovered"], *rows]


def describe_neurons(neurons: list[Neuron]) -> str:
    parts = []
    for block in sorted({neuron.block for neuron in neurons}):
        indices = sorted(neuron.index for neuron in neurons if neuron.block == block)
        parts.append(f"block {block}: {', '.join(map(str, indices))}")
    return "; ".join(parts) or "none"
