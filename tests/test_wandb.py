"""Logging to wandb: resumed uploads, failures, and wandb's environment variables."""

import json
import signal
import sys
from types import SimpleNamespace
from unittest.mock import Mock

from common.errors import UserError

import pytest
from helpers import TINY, read_files, read_metrics, run_process, run_tiny


@pytest.fixture
def wandb(monkeypatch):
    module = Mock()
    module.setup.return_value = SimpleNamespace(settings=SimpleNamespace(mode="online"))
    run = module.init.return_value
    run.offline, run.summary = False, {}  # the summary holds the server's last value of each key
    run.log.side_effect = run.summary.update
    monkeypatch.setitem(sys.modules, "wandb", module)
    return module


def list_logged_records(wandb):
    """Return (step, is_evaluation) for each record passed to the mock's `run.log`."""
    records = [call.args[0] for call in wandb.init.return_value.log.call_args_list]
    return [(record["iter"], "val/loss" in record) for record in records]


def test_resume_continues_same_wandb_run(tmp_path, wandb):
    run_tiny(tmp_path, "--wandb_log", "--max_iters=5")
    run_tiny(tmp_path, "--wandb_log")
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert first["id"] == second["id"] and first["resume"] == "allow" and first["mode"] is None
    assert first["group"] == "toy"
    assert (first["config"]["arm"], first["config"]["n_layer"]) == ("bos_override", 2)
    run = wandb.init.return_value
    run.define_metric.assert_any_call("*", step_metric="tokens")
    records = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    for call, record in zip(run.log.call_args_list, records, strict=True):
        logged = {key: x for key, x in call.args[0].items() if not key.startswith("0_headline/")}
        assert logged == record | {"is_evaluation": "val/loss" in record} and not call.kwargs


def test_missing_login_selects_offline_mode_without_prompt(tmp_path, wandb):
    wandb.login.return_value = False
    run_tiny(tmp_path, "--wandb_log")
    wandb.login.assert_called_once_with(prompt=False, verify=False)
    assert wandb.init.call_args.kwargs["mode"] == "offline"


@pytest.mark.parametrize("method_name", ["init", "log"])
def test_wandb_failure_does_not_stop_training(tmp_path, wandb, method_name, capsys):
    method = wandb.init if method_name == "init" else wandb.init.return_value.log
    method.side_effect = RuntimeError("service unavailable")
    assert read_metrics(run_tiny(tmp_path, "--wandb_log"), "iter")[-1] == 10
    assert "service unavailable" in capsys.readouterr().out


def test_real_wandb_logs_offline_and_run_directory_excludes_secrets(tmp_path, monkeypatch):
    secret = "0123456789abcdef" * 2 + "01234567"
    monkeypatch.setenv("WANDB_API_KEY", secret)
    monkeypatch.setenv("HF_TOKEN", secret)
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    flags = f"--out_dir={tmp_path}/run", "--wandb_log=true"
    run_process(sys.executable, "train.py", "bos_override", *TINY, *flags, log=tmp_path / "log")
    (wandb_path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    expected = read_metrics(tmp_path / "run", "attn/bos/L1")[-1]
    assert repr(expected).encode() in wandb_path.read_bytes()
    assert not any(secret.encode() in content for content in read_files(tmp_path / "run").values())


@pytest.mark.parametrize("offline", [False, True])
def test_resume_sends_undelivered_records(tmp_path, wandb, offline):
    run, received_steps = wandb.init.return_value, []

    def receive_record(record):
        if record["iter"] in failing_steps:
            if offline:
                raise OSError("No space left on device")
            return  # the record was queued, and the connection was never restored
        received_steps.append(record["iter"])
        run.summary.update(record)

    run.offline, run.log.side_effect, failing_steps = offline, receive_record, {3, 4, 5}
    run_tiny(tmp_path, "--wandb_log", "--max_iters=5")
    failing_steps.clear()
    run_tiny(tmp_path, "--wandb_log")
    assert received_steps == read_metrics(tmp_path, "iter")


@pytest.mark.parametrize("offline", [False, True])
def test_resume_after_crash_logs_each_record_once_in_order(tmp_path, wandb, offline):
    wandb.init.return_value.offline = offline
    for max_iters in (8, 6):  # the second crash is at an earlier step than the first
        run_tiny(tmp_path, "--wandb_log", f"--max_iters={max_iters}")
        (tmp_path / f"ckpt_{max_iters:06}.pt").unlink()
    run_tiny(tmp_path, "--wandb_log")
    logged = list_logged_records(wandb)
    assert logged == sorted(set(logged)) and {step for step, _ in logged} == set(range(11))


def test_deleted_wandb_run_is_uploaded_under_new_id(tmp_path, wandb):
    run_tiny(tmp_path, "--wandb_log", "--max_iters=5")
    deleted_id, run = wandb.init.call_args.kwargs["id"], wandb.init.return_value
    run.log.reset_mock()

    def init_run(id, **_):
        if id == deleted_id:
            raise TimeoutError("Run initialization has timed out")
        return run

    wandb.init.side_effect = init_run
    run_tiny(tmp_path, "--wandb_log", "--max_iters=7")
    run_tiny(tmp_path, "--wandb_log")
    ids = [call.kwargs["id"] for call in wandb.init.call_args_list]
    assert ids[1] == deleted_id != ids[2] == ids[3] and wandb.init.call_args.kwargs["mode"] is None
    assert [step for step, _ in list_logged_records(wandb)] == read_metrics(tmp_path, "iter")


def test_finish_receives_exit_code_and_cannot_block_exit(tmp_path, wandb):
    finish, handlers = wandb.init.return_value.finish, []
    finish.side_effect = lambda _: handlers.append(signal.getsignal(signal.SIGTERM))
    run_tiny(tmp_path / "finished", "--wandb_log")
    with pytest.raises(UserError, match="the run diverged"):
        run_tiny(tmp_path / "diverged", "--wandb_log", "--learning_rate=1e30")
    assert [call.args for call in finish.call_args_list] == [(0,), (1,)]
    assert handlers == [signal.getsignal(signal.SIGTERM)] * 2  # so SIGTERM interrupts the upload
    assert 0 < wandb.Settings.call_args.kwargs["finish_timeout"] <= 60


def test_environment_variables_apply_unless_flag_overrides(tmp_path, wandb, monkeypatch):
    for name in ("WANDB_PROJECT", "WANDB_RUN_GROUP", "WANDB_NAME"):
        monkeypatch.setenv(name, name.lower())
    run_tiny(tmp_path, "--wandb_log", "--wandb_group=flag")
    actual = [wandb.init.call_args.kwargs[key] for key in ("project", "group", "name")]
    assert actual == ["wandb_project", "flag", "wandb_name"]


def test_agent_trials_use_separate_directories(tmp_path, wandb, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    for run_id, learning_rate in (("a", 0.001), ("b", 0.002)):
        monkeypatch.setenv("WANDB_RUN_ID", run_id)
        run_tiny(tmp_path, "--wandb_log", f"--learning_rate={learning_rate}")
        assert read_metrics(tmp_path / run_id, "lr")[-1] == pytest.approx(learning_rate)
        assert wandb.init.call_args.kwargs["id"] == run_id
