"""The scale of each metric, the correction for multiple comparisons, and the paired figures."""

import csv

import numpy as np
import pytest
import torch
from helpers import BOS, TINY, read_summary, run_tiny, write_mock_run
from scipy import stats

from analyze import report
from analyze.compare.curves import CurvePlotter
from analyze.compare.groups import group_runs, select_groups
from analyze.compare.paired_figures import plot_depth_profiles, plot_loss_differences, plot_seeds
from analyze.compare.results import compare_groups
from analyze.compare.runs import load_runs
from analyze.inside.massive_activations import find_massive_activation
from analyze.output.statistics import apply_holm_correction, estimate_mean
from analyze.subject import load_subject
from analyze.trace import trace
from tools.sweep.__main__ import run_sweep

KURTOSIS = {"baseline_doc_mask": [1300.0, 2100.0, 900.0], "bos_override": [28.0, 24.0, 11.0]}
LOSSES = {"baseline_doc_mask": [3.0, 3.2, 3.1], "bos_override": [3.01, 3.16, 3.12]}


@pytest.fixture
def study(tmp_path):
    for arm, values in KURTOSIS.items():
        for seed, kurtosis in enumerate(values):
            metrics = {"resid/kurtosis": kurtosis, "attn/sink_rate": 0.0}
            metrics |= {"resid/kurtosis/L0": kurtosis, "resid/kurtosis/L1": kurtosis / 10}
            write_mock_run(tmp_path, arm, seed, [4, LOSSES[arm][seed]], metrics=metrics)
    return tmp_path


def make_plotter(directory):
    return CurvePlotter(group_runs(load_runs([str(directory)])), 5.5)


def test_magnitude_intervals_match_scipy_on_logarithms(study):
    control, override = (np.log(values) for values in KURTOSIS.values())
    row = read_summary(study, key="resid/kurtosis")["bos_override"]
    paired = stats.ttest_rel(override, control)
    expected = np.exp([(override - control).mean(), *paired.confidence_interval()])
    assert [row[f"ratio{x}"] for x in ("", "_low", "_high")] == pytest.approx(expected)
    assert row["p_value"] == pytest.approx(paired.pvalue)
    bounds = np.exp(stats.ttest_1samp(override, 0).confidence_interval())
    expected = [stats.gmean(KURTOSIS["bos_override"]), *bounds]
    assert [row[f"geometric_mean{x}"] for x in ("", "_low", "_high")] == pytest.approx(expected)
    assert read_summary(study)["bos_override"]["ratio"] is None  # a loss is not a magnitude


def test_ratio_appears_in_every_output(study, capsys):
    output_directory = study / "report"
    report.main([str(study), f"--out_dir={output_directory}"])
    outputs = [(output_directory / x).read_text() for x in ("index.html", "summary_paired.tex")]
    for text in (capsys.readouterr().out, *outputs):
        assert "0.014x (0.0061 to 0.034)" in text and "Holm" in text
    with (output_directory / "summary.csv").open(encoding="utf-8-sig") as file:
        rows = {x["key"]: x for x in csv.DictReader(file) if x["group"] == "bos_override"}
    assert float(rows["resid/kurtosis"]["ratio"]) == pytest.approx(0.01444, rel=1e-3)
    assert (rows["resid/kurtosis"]["clear"], rows["val/loss"]["clear"]) == ("True", "False")


def test_zero_magnitude_is_left_out_with_its_pair(tmp_path):
    for arm, values in {"baseline_doc_mask": [0.0, 8.0, 2.0], "bos_override": [5, 2, 2]}.items():
        for seed, value in enumerate(values):
            write_mock_run(tmp_path, arm, seed, [4, 3], metrics={"mlp/max_bos": value})
    rows = read_summary(tmp_path, key="mlp/max_bos")
    assert rows["baseline_doc_mask"]["geometric_mean"] == pytest.approx(4)
    assert rows["bos_override"]["ratio"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("p_values", "expected"),
    [
        ([0.04], [True]),
        ([0.04, 0.01, 0.02], [True, True, True]),  # Bonferroni's would reject only one
        ([0.04, 0.01, 0.03], [False, True, False]),  # 0.03 > 0.05 / 2 ends the procedure
        ([0.02, 0.03, 0.04], [False, False, False]),
    ],
)
def test_holm_correction_steps_down(p_values, expected):
    samples = [np.array([-1, 0, 1]) + stats.t.isf(p / 2, 2) / 3**0.5 for p in p_values]
    estimates = apply_holm_correction([estimate_mean(list(x), signed=True) for x in samples])
    assert [x.p_value for x in estimates] == pytest.approx(p_values)
    assert [x.is_clear for x in estimates] == expected


def test_loss_difference_band_is_paired_interval(study):
    plotter = make_plotter(study)
    control, override = plotter.groups
    pairing = compare_groups([control, override], [control, override]).pairings[override]
    (ax,) = plot_loss_differences(plotter, {override: pairing}).axes
    band = {y for x, y in ax.collections[0].get_paths()[0].vertices if x == 100}
    expected = stats.ttest_rel(*reversed(LOSSES.values())).confidence_interval()
    assert sorted(band) == pytest.approx(list(expected))


def test_figures_show_each_seed_and_each_block(study):
    plotter = make_plotter(study)
    (ax,) = plot_seeds(plotter, ["resid/kurtosis"]).axes
    dots = [list(line.get_ydata()) for line in ax.lines if line.get_marker() == "o"]
    assert dots == list(KURTOSIS.values()) and ax.get_yscale() == "log"
    (ax,) = plot_depth_profiles(plotter, ["resid/kurtosis"]).axes
    for line, values in zip(ax.lines, KURTOSIS.values(), strict=True):
        assert line.get_ydata() == pytest.approx(stats.gmean(values) * np.array([1, 0.1]))


def test_axes_omit_step_0_and_give_zero_rate_a_positive_range(study):
    kurtosis_ax, rate_ax = (
        make_plotter(study).plot_metrics(["resid/kurtosis", "attn/sink_rate"]).axes
    )
    assert kurtosis_ax.dataLim.x0 == 100 and rate_ax.dataLim.x0 == 0
    assert rate_ax.get_ylim()[1] == 1


def test_config_file_name_selects_arm_in_sweep_and_report(tmp_path):
    (tmp_path / "my_arm.py").write_text('extends = ["bos_override"]\nqk_norm = True\n')
    arms = f"--arms={tmp_path}/my_arm.py"
    runs = run_sweep([*TINY, "--max_iters=1", arms, "--seeds=1", f"--out_dir={tmp_path}/sweep"])
    groups = group_runs(load_runs(list(map(str, runs))))
    assert groups[0].arm != "my_arm"
    assert select_groups(groups, "my_arm")[0].runs == groups[0].runs


def test_arm_name_excludes_other_arms_that_began_from_its_config_file(tmp_path):
    write_mock_run(tmp_path, "bos_override", 1, [4, 3])
    write_mock_run(tmp_path, "bos_override", 1, [4, 3], "--xsa=true")
    groups = group_runs(load_runs([str(tmp_path)]))
    assert [group.arm for group in select_groups(groups, "bos_override")] == ["bos_override"]


def test_override_run_uses_largest_dimension_of_each_block_input(tmp_path):
    subject = load_subject(str(run_tiny(tmp_path, "--n_layer=3", "--max_iters=0")))
    with torch.no_grad():
        for block, (dim, value) in zip(subject.model.h, [(3, 9), (7, -8), (11, 99)], strict=True):
            block.bos_override[dim] = value
    massive = find_massive_activation(trace(subject, torch.tensor([[BOS, 1, 2, 3]])))
    by_block = [massive.get_for_block(index) for index in (1, 2)]
    assert [(x.dim, x.sign) for x in by_block] == [(3, 1), (7, -1)]
    assert massive.dim == 3  # no attention reads the last vector
