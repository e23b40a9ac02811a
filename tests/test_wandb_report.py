"""What wandb shows: offline runs read back with its own commands, and the workspace request."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import TINY, read_metrics, run_process, write_mock_run


def read_with_leet(*args):
    command = [sys.executable, "-m", "wandb", "leet", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def read_records(run_path, record_type):
    records = map(json.loads, read_with_leet("inspect", "--json", run_path).splitlines())
    return [record[record_type] for record in records if record["type"] == record_type]


def test_training_run_leads_with_headline_and_hides_per_block_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    flags = f"--out_dir={tmp_path}/run", "--wandb_log=true"
    run_process(sys.executable, "train.py", "bos_override", *TINY, *flags, log=tmp_path / "log")
    (run_path,) = tmp_path.glob("wandb/offline-run-*")
    summary = json.loads(read_with_leet("summary", run_path))["summary"]
    headline = ["val/loss", "resid/max_bos", "attn/bos", "mlp/w_out_norm_max"]
    expected = [read_metrics(tmp_path / "run", key)[-1] for key in headline]
    assert [summary[key] for key in sorted(summary)[:4]] == pytest.approx(expected)
    metrics = read_records(run_path, "metric")
    hidden = {metric["name"] for metric in metrics if metric["options"].get("hidden")}
    assert {"attn/bos/L1", "attn/bos/L1/H0", "mlp/max_bos/L0"} <= hidden
    assert hidden.isdisjoint(headline)


def test_report_is_one_offline_run_with_tables_and_figures(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    (study := tmp_path / "study").mkdir()
    for seed, loss in enumerate([2.0, 2.5]):
        write_mock_run(study, "baseline_doc_mask", seed, [4, 3])
        write_mock_run(study, "bos_override", seed, [4, loss])
    command = "-m", "analyze.report", study, "--wandb", f"--out_dir={tmp_path}/report"
    for _ in range(2):
        run_process(sys.executable, *command, log=tmp_path / "log")
    run_paths = sorted(tmp_path.glob("wandb/offline-run-*"))
    first, second = (read_records(path, "run")[0] for path in run_paths)
    assert first["run_id"] == second["run_id"]
    assert (second["project"], second["run_group"]) == ("bos-override", "toy")

    summary = json.loads(read_with_leet("summary", run_paths[1]))["summary"]
    files = run_paths[1] / "files"
    table = json.loads((files / summary["tables/summary_paired"]["path"]).read_text())
    assert table["data"] == [["bos_override", "baseline_doc_mask", "2", "-0.8 ± 3.2"]]
    image = files / summary["figures/loss_paired"]["path"]
    assert image.read_bytes() == (tmp_path / "report/loss_paired.png").read_bytes()


@pytest.fixture
def wandb_server(monkeypatch):
    """Serve a mock of wandb's GraphQL API on loopback, and keep the views that it is sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            response = {"data": {"viewer": {"id": "1", "entity": "team", "username": "user"}}}
            if "upsertView" in request["query"]:
                server.views.append(request["variables"])
                view = {"id": "1", "name": request["variables"]["name"]}
                response = server.error or {"data": {"upsertView": {"view": view}}}
            body = json.dumps(response).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.views, server.error = [], None
        # As the proxy too, it receives any request that is meant for another host.
        for name in ("WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def save_workspace_in_subprocess(log):
    code = "from analyze.compare.wandb_report import save_workspace as save\n"
    code += "print('url:', repr(save('team', 'bos-override', 'toy')))"
    run_process(sys.executable, "-c", code, log=log)
    return log.read_text()


def test_workspace_groups_by_arm_with_headline_panels_first(tmp_path, wandb_server):
    output = save_workspace_in_subprocess(tmp_path / "log")
    (view,) = wandb_server.views
    assert (view["entityName"], view["projectName"]) == ("team", "bos-override")
    assert "/team/bos-override?nw=" in output.partition("url:")[2]
    spec = json.loads(view["spec"])["section"]
    panels = spec["panelBankConfig"]["sections"][0]["panels"]
    keys = [key for panel in panels for key in panel["config"]["metrics"]]
    assert keys == ["val/loss", "resid/max_bos", "attn/bos", "mlp/w_out_norm_max"]
    assert spec["runSets"][0]["grouping"] == [{"section": "config", "name": "arm.value"}]


def test_workspace_failure_is_reported_without_raising(tmp_path, wandb_server):
    wandb_server.error = {"errors": [{"message": "permission denied"}]}
    output = save_workspace_in_subprocess(tmp_path / "log")
    assert "could not save the workspace view" in output and "url: ''" in output
