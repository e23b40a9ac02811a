"""Means with 95% confidence intervals, over seeds or over sequences."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Estimate(NamedTuple):
    mean: float | None
    margin: float | None = None  # half-width of the interval; None with fewer than two samples
    signed: bool = False  # whether to print a "+" before a positive mean, as for a difference
    n: int = 0  # sample size
    show_n: bool = False
    decimals: int | None = None  # default: enough for two significant digits of `margin`
    is_log: bool = False  # whether `mean` and `margin` are of logarithms; if `signed`, of a ratio
    is_clear: bool = False  # whether it is significant after correcting for multiple comparisons

    @property
    def interval(self) -> tuple[float | None, float | None, float | None]:
        """The estimate and its lower and upper bounds, in the metric's own units."""
        to_units = math.exp if self.is_log else float
        if self.mean is None or self.margin is None:
            return None if self.mean is None else to_units(self.mean), None, None
        low, high = self.mean - self.margin, self.mean + self.margin
        return to_units(self.mean), to_units(low), to_units(high)

    @property
    def p_value(self) -> float | None:
        """That of the two-sided t-test against a mean of zero; None if the samples do not vary."""
        if self.mean is None or not self.margin:
            return None
        from scipy.special import stdtr, stdtrit

        t = abs(self.mean) / self.margin * stdtrit(self.n - 1, 0.975)
        return float(2 * stdtr(self.n - 1, -t))

    @property
    def is_significant(self) -> bool:
        """Whether the confidence interval excludes zero."""
        return self.mean is not None and self.margin is not None and abs(self.mean) > self.margin


def choose_decimals(margin: float) -> int:
    """Return the number of decimals, from 0 to 5, that gives `margin` two significant digits."""
    return min(5, max(0, 1 - math.floor(math.log10(margin))))


def align_column_precision(table: list[list[Any]]) -> list[list[Any]]:
    """Give all estimates in each column of `table` the same number of decimals, in place.

    A column's median margin gets two significant digits, unless its largest would get over three.
    """
    for i in range(len(table[0])):
        rows = [row for row in table if isinstance(row[i], Estimate)]
        if margins := sorted(x for row in rows if (x := row[i].margin) and math.isfinite(x)):
            median_margin = margins[(len(margins) - 1) // 2]
            decimals = min(choose_decimals(median_margin), choose_decimals(margins[-1]) + 1)
            for row in rows:
                row[i] = row[i]._replace(decimals=decimals)
    return table


def estimate_mean(values: Sequence[float], signed: bool = False) -> Estimate:
    """Return the mean of `values` with its Student's t confidence interval."""
    if len(values) < 2:
        return Estimate(values[0] if values else None, None, signed, len(values))
    from scipy.special import stdtrit

    standard_error = np.std(values, ddof=1) / len(values) ** 0.5
    margin = float(stdtrit(len(values) - 1, 0.975) * standard_error)
    return Estimate(float(np.mean(values)), margin, signed, len(values))


def estimate_difference(values: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """Estimate the mean of the paired differences, `values` minus `baseline`."""
    pairs = zip(values, baseline, strict=True)
    return estimate_mean([value - reference for value, reference in pairs], signed=True)


def estimate_geometric_mean(values: Sequence[float]) -> Estimate:
    """Apply Student's t to the logarithms of `values`. A zero has none, and is left out of `n`."""
    return estimate_mean([math.log(value) for value in values if value > 0])._replace(is_log=True)


def estimate_geometric_ratio(values: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """Estimate the geometric mean of the paired ratios, without the pairs that have a zero."""
    pairs = zip(values, baseline, strict=True)
    ratios = [value / reference for value, reference in pairs if reference > 0]
    return estimate_geometric_mean(ratios)._replace(signed=True)


def apply_holm_correction(estimates: list[Estimate]) -> list[Estimate]:
    """Set `is_clear` by Holm's step-down procedure, at a family-wise error rate of 5%."""
    p_values = {i: p for i, estimate in enumerate(estimates) if (p := estimate.p_value) is not None}
    estimates = list(estimates)
    for rank, i in enumerate(sorted(p_values, key=p_values.__getitem__)):
        if p_values[i] > 0.05 / (len(p_values) - rank):
            break
        estimates[i] = estimates[i]._replace(is_clear=True)
    return estimates


def estimate_ratio(values: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """Estimate mean(`values`) / mean(`baseline`) from paired samples, by the delta method."""
    baseline_mean = float(np.mean(baseline))
    ratio = float(np.mean(values)) / baseline_mean
    pairs = zip(values, baseline, strict=True)
    residuals = [(value - ratio * reference) / baseline_mean for value, reference in pairs]
    return Estimate(ratio, estimate_mean(residuals).margin)
