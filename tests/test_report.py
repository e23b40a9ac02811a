import csv
import json

from common.errors import UserError

import pytest
from helpers import read_summary, run_tiny, write_mock_run
from matplotlib.image import imread
from scipy import stats

from analyze import report
from analyze.compare.curves import CurvePlotter
from analyze.compare.groups import group_runs
from analyze.compare.metrics_csv import write_metrics_csv
from analyze.compare.results import build_result_sections, compare_groups
from analyze.compare.runs import load_runs
from analyze.output.page import print_sections
from analyze.output.statistics import Estimate, align_column_precision
from analyze.output.tables import format_latex_table, format_value


def capture_summary(directory, capsys):
    groups = group_runs(load_runs([str(directory)]))
    print_sections(build_result_sections(compare_groups(groups, groups), ["val/loss"]))
    return capsys.readouterr().out


def test_paired_difference_matches_scipy(tmp_path):
    control, override = [2.0, 2.5, 3.0, 2.2], [1.9, 2.45, 2.8]
    for arm, losses in (("baseline_doc_mask", control), ("bos_override", override)):
        for seed, loss in enumerate(losses):
            write_mock_run(tmp_path, arm, seed, [4, loss])
    write_mock_run(tmp_path, "bos_override", 3, [4, 2, 9])  # diverged, so it is not paired
    row = read_summary(tmp_path)["bos_override"]
    interval = stats.ttest_rel(override, control[:3]).confidence_interval()
    assert (row["seeds"], row["diverged"], row["pairs"]) == (4, 1, 3)
    assert row["difference"] - row["difference_ci95"] == pytest.approx(interval.low)
    assert row["difference"] + row["difference_ci95"] == pytest.approx(interval.high)


def test_summary_excludes_unfinished_seed(tmp_path):
    for seed in (1, 2, 3):
        write_mock_run(tmp_path, "baseline_doc_mask", seed, [4, 3])
        directory = write_mock_run(tmp_path, "bos_override", seed, [4, 2])
    metrics_path = directory / "metrics.jsonl"
    metrics_path.write_text(metrics_path.read_text().splitlines(keepends=True)[0])
    row = read_summary(tmp_path)["bos_override"]
    assert (row["tokens"], row["mean"], row["pairs"], row["difference"]) == (100, 2, 2, -1)


def test_summary_pools_seeds_per_swept_max_iters(tmp_path):
    for seed in (1, 2):
        write_mock_run(tmp_path, "baseline", seed, [4, 3], "--max_iters=1")
        write_mock_run(tmp_path, "baseline", seed, [4, 3, 2], "--max_iters=2")
    rows = read_summary(tmp_path)
    assert [rows[f"baseline, max_iters={n}"]["seeds"] for n in (1, 2)] == [2, 2]


def test_summary_pools_and_pairs_only_comparable_runs(tmp_path):
    write_mock_run(tmp_path, "baseline_doc_mask", 1, [4, 3, 2])
    write_mock_run(tmp_path, "bos_override", 1, [4, 2.5])  # compared at 100 tokens
    write_mock_run(tmp_path, "bos_override", 1, [4, 1, 1], "--learning_rate=0.5")
    write_mock_run(tmp_path, "bos_override", 1, [4, 2.5], "--wandb_run_name=duplicate")
    rows = read_summary(tmp_path)
    assert [row["seeds"] for row in rows.values()] == [1, 1, 1, 1]
    assert rows["bos_override, learning_rate=0.003"]["difference"] == -0.5
    assert rows["bos_override, learning_rate=0.5"]["pairs"] == 0


@pytest.mark.parametrize(
    ("val_losses", "train_losses", "expected"),
    [
        ([4, 2, 3, 5], None, 200),
        ([4, 2, 5, 2], None, None),
        ([4, 2, 3, 5], [4, 2, 1, 0.5], None),
        ([4, 2, 3, 5, 6], [4, 2, 0.01, 0.03, 0.05], None),
        ([4, 2, *[5] * 98], [4, *[0.1, 1.5] * 49, 1.5], None),
    ],
    ids=["divergence", "transient spike", "overfitting", "noise near zero", "noisy batches"],
)
def test_diverged_at_detects_only_sustained_increase(tmp_path, val_losses, train_losses, expected):
    directory = write_mock_run(tmp_path, "baseline", 1, val_losses, train_losses=train_losses)
    assert load_runs([str(directory)])[0].diverged_at == expected


def test_report_of_trained_runs_escapes_run_names(tmp_path):
    name = "=cmd() <script>$x^$"
    run_tiny(tmp_path / "a", f"--wandb_run_name={name}")
    with (run_tiny(tmp_path / "b", arm="softmax1") / "metrics.jsonl").open("a") as file:
        file.write('{"iter": 11, "truncated')
    with pytest.raises(UserError, match="diverged"):
        run_tiny(tmp_path / "c", "--learning_rate=1e30")
    report.main([str(tmp_path), f"--out_dir={tmp_path}/report"])
    page = (tmp_path / "report/index.html").read_text()
    assert "<script>" not in page and "=cmd() &lt;script&gt;$x^$" in page
    assert "diverged at" in page and "<th>learning_rate</th>" in page
    stems = "loss seeds depth mlp_bos max_activation attention weights override_vectors_1"
    for stem in [*stems.split(), "loss_by_learning_rate"]:
        assert all((tmp_path / f"report/{stem}.{x}").stat().st_size for x in ("png", "pdf"))
    with (tmp_path / "report/metrics.csv").open() as file:
        assert next(csv.DictReader(file))["run"] == f"'{name}"


def test_report_rejects_directory_without_runs(tmp_path):
    with pytest.raises(UserError, match="not a run directory"):
        report.main([str(tmp_path)])


@pytest.mark.parametrize("flags", [[], ["--max_iters=9"]], ids=["finished", "in progress"])
def test_summary_excludes_seed_with_fewer_tokens(tmp_path, capsys, flags):
    for arm, loss in (("baseline_doc_mask", 3), ("bos_override", 2)):
        for seed in range(4):
            losses = [4, 3.9] if (arm, seed) == ("bos_override", 3) else [4, 3.5, loss]
            directory = write_mock_run(tmp_path, arm, seed, losses, *flags)
    metrics_path = directory / "metrics.jsonl"  # this run stops between the others' evaluations
    metrics_path.write_text(metrics_path.read_text().replace('"tokens": 100', '"tokens": 50'))
    row = read_summary(tmp_path)["bos_override"]
    assert (row["tokens"], row["mean"], row["pairs"], row["difference"]) == (200, 2, 3, -1)
    assert "4 (1 stopped short)" in capture_summary(tmp_path, capsys)


def test_untrained_runs_are_not_paired(tmp_path, capsys):
    for arm in ("baseline_doc_mask", "bos_override"):
        write_mock_run(tmp_path, arm, 1, [4], "--max_iters=9")
    assert "not paired: it has not been evaluated since" in capture_summary(tmp_path, capsys)


def test_runs_on_different_datasets_get_separate_tables_and_no_pair(tmp_path, capsys):
    write_mock_run(tmp_path, "baseline_doc_mask", 1, [4, 2])
    write_mock_run(tmp_path, "bos_override", 1, [9, 7], "--dataset=wiki", fingerprint="w")
    output = capture_summary(tmp_path, capsys)
    first, second = output.split("\nSummary, on")[1:3]
    assert "from toy" in first and "bos_override" not in first and "from wiki" in second
    assert "its dataset is w, not f" in output


def test_report_flags_select_metrics_baseline_order_and_labels(tmp_path):
    for seed in (1, 2):
        for arm in ("baseline_doc_mask", "bos_override", "k_bias"):
            run_tiny(tmp_path / f"{arm}{seed}", f"--seed={seed}", "--max_iters=2", arm=arm)
    output_directory, label = tmp_path / "report", r"\input{x} 5%$_\,["
    flags = "--metrics=attn/sink_rate,attn/bos/L1", "--baseline=k_bias", "--width=6"
    arms_flag, output_flag = f"--arms=bos_override:{label},k_bias", f"--out_dir={output_directory}"
    report.main([str(tmp_path), *flags, arms_flag, output_flag])
    table = (output_directory / "summary.tex").read_text()
    header, first, second = [line for line in table.splitlines() if " & " in line]
    assert header.startswith(r"arm & seeds & tokens & sink rate & \begin{tabular}")
    assert r"attention \\ to BOS, \\ block 1" in header
    assert first.startswith(r"\textbackslash{}input\{x\} 5\%\$\_,{[} & 2 & ")
    assert second.startswith(r"k\_bias & ")
    assert r"$\pm$" in (output_directory / "summary_paired.tex").read_text()
    assert imread(output_directory / "overview.png").shape[1] == 6 * 190

    report.main([str(tmp_path / "k_bias1"), output_flag, "--metrics=val/loss"])
    assert not list(output_directory.glob("override_vectors*"))
    assert not (output_directory / "summary_paired.tex").exists()
    for flag, message in [
        ("--metrics=val/los", "did you mean 'val/loss'"),
        ("--baseline=x", r"no run has the arm 'x' \(available: "),
    ]:
        with pytest.raises(UserError, match=message):
            report.main([str(tmp_path), flag])


def test_metrics_csv_contains_every_record(tmp_path):
    runs = [run_tiny(tmp_path / arm, arm=arm) for arm in ("bos_override", "softmax1")]
    write_metrics_csv(tmp_path / "all.csv", load_runs([str(tmp_path)]))
    records = [
        json.loads(x) for run in runs for x in (run / "metrics.jsonl").read_text().splitlines()
    ]
    rows = csv.DictReader((tmp_path / "all.csv").read_text().splitlines())
    actual = [{key: float(x) for key, x in list(row.items())[3:] if x} for row in rows]
    assert actual == [{key: x for key, x in record.items() if x is not None} for record in records]


def test_latex_table_is_transposed_for_narrow_column():
    table = [["arm", *(f"metric {i}" for i in range(5))], ["xsa", *range(5)]]
    assert r"xsa & 0 & 1 & 2 & 3 & 4 \\" in format_latex_table(table, 5.5, "")
    transposed = format_latex_table(table, 3, "two\nlines")
    assert transposed.startswith("% two lines\n") and transposed.count("toprule") == 1
    assert r"metric 4 & 4 \\" in transposed


def test_latex_table_of_two_arms_is_not_split_at_paper_column_width():
    cells = [Estimate(1234.5, 23.4)] * 9
    header = ["arm", *["attention to BOS in the block"] * 9]
    table = [header, ["baseline_doc_mask", *cells], ["bos_override", *cells]]
    assert format_latex_table(table, 3.25, "").count("toprule") == 1


def test_column_has_uniform_precision_and_no_negative_zero():
    table = [["x"], [Estimate(-1e-9, 1e-7, True)], [Estimate(0.51234, 0.25)]]
    first, second = (format_value(row[0]) for row in align_column_precision(table)[1:])
    assert not first.startswith("-") and len(first) == len(second)


def test_plot_includes_negative_residual_metric(tmp_path):
    path = write_mock_run(tmp_path, "baseline", 1, [4, 3]) / "metrics.jsonl"
    path.write_text(path.read_text().replace('"val/rows"', '"resid/mean": -2, "val/rows"'))
    plotter = CurvePlotter(group_runs(load_runs([str(tmp_path)])), 5)
    (ax,) = plotter.plot_metrics(["resid/mean"]).axes
    y_min, y_max = ax.get_ylim()
    assert y_min < -2 < y_max
