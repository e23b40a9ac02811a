"""Config files, flags, and each command's --help."""

import ast
import subprocess
import sys

from common.cli import format_help
from common.errors import UserError

import pytest
from helpers import COMMANDS, ROOT
from torch.distributed.run import get_args_parser

from config.arms import get_arm_name, get_mechanisms
from config.parse import list_masked_arms, parse_config
from config.schema import ALL_FIELDS, MECHANISM_FIELDS, Config
from runs.code_version import MODEL_FILES, SOURCES


def find_read_fields(file_names):
    """Return the attributes that the files read from `cfg`, `config`, or Config's `self`."""
    return {
        node.attr
        for file_name in file_names
        for node in ast.walk(ast.parse(SOURCES[file_name]))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
        if ast.unparse(node.value).endswith(
            "self" if file_name == "config/schema.py" else ("cfg", "config")
        )
    }


def test_packaged_configs_match_published_hyperparameters():
    cfg = parse_config([f"{ROOT}/config/bos_override.py"])
    assert cfg.global_batch_size * cfg.block_size == 491_520
    assert (cfg.learning_rate, cfg.min_lr) == (6e-4, 6e-5)
    assert (cfg.warmup_iters, cfg.lr_decay_iters) == (2000, 600_000)
    assert cfg.bos_override and cfg.doc_mask and cfg.reset_positions and cfg.bos_rows
    assert cfg.wandb_log and cfg.out_dir == "out/bos_override-seed1337"
    assert not parse_config(["baseline"]).bos_rows
    published = parse_config(["bos_override", "as_published"])
    assert published.doc_mask and not published.reset_positions and not published.keep_tails


@pytest.mark.parametrize("name", ["baseline", *list_masked_arms()])
def test_arm_name_matches_config_file_name(name):
    assert get_arm_name(parse_config([name, "toy"])) == name


def test_every_mechanism_has_config_file():
    configs = [parse_config([name]) for name in list_masked_arms()]
    assert {field for cfg in configs for field in get_mechanisms(cfg)} == set(MECHANISM_FIELDS)


def test_source_reads_every_config_field():
    """An unread field has no effect, so a run that sets it would silently equal its control."""
    unread = set(MECHANISM_FIELDS) - find_read_fields(MODEL_FILES)
    assert not unread, "neither model.py nor attention.py reads these; see docs/extending.md"
    unread = set(ALL_FIELDS) - find_read_fields(SOURCES)
    assert not unread, "no training code reads these fields as cfg.FIELD or config.FIELD"


def test_config_files_apply_once_in_order(tmp_path):
    (tmp_path / "custom.py").write_text("extends = 'baseline'\nn_layer = 7\nn_head = 4")
    cfg = parse_config(["bos_override", "toy", str(tmp_path / "custom.py"), "--n_head=2"])
    assert (cfg.batch_size, cfg.n_layer, cfg.n_head) == (32, 7, 2)  # baseline.py's batch_size is 24


def test_config_file_extends_packaged_file_of_same_name(tmp_path):
    (tmp_path / "bos_override.py").write_text("extends = 'bos_override'")
    assert parse_config([str(tmp_path / "bos_override.py")]).bos_override


def test_parser_accepts_nanogpt_config_with_bom_and_crlf(tmp_path):
    text = "import time\nfrom math import sqrt\nbatch_size = 5 * 8\n"
    text += "wandb_run_name = 'é' + str(time.time())\n"
    (tmp_path / "finetune.py").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    cfg = parse_config([str(tmp_path / "finetune.py")])
    assert cfg.batch_size == 40 and cfg.wandb_run_name.startswith("é")


def test_parser_coerces_flags_to_field_types():
    flags = "--learning_rate=1 --compile=false --wandb_run_name=123 --eval_only --seed 4"
    cfg = parse_config(flags.split())
    assert (cfg.learning_rate, cfg.compile, cfg.wandb_run_name) == (1.0, False, "123")
    assert cfg.eval_only and cfg.out_dir == "out/run-seed4"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rat = 1", r"'learning_rat' in .*bad.py; did you mean 'learning_rate'"),
        ("n_layer = 0", "n_layer=0 must be greater than 0"),
        ("batch_size = 0", "batch_size=0 in .*greater than 0"),
        ("learning_rate = float('nan')", "finite"),
        ("\nn_layer = twelve", "bad.py, line 2: NameError"),
        ("n_layer = ", "SyntaxError"),
        ("extends = 'basline'", "did you mean 'baseline'"),
        ("n_head = 5", "multiple of n_head"),
        ("reset_positions = True", "needs doc_mask"),
        ("extends = 'fast'\nlr_decay_iters = 9", "learning rate is zero from step 9"),
        ("keep_iters = 'all'", "must list steps"),
    ],
)
def test_invalid_config_error_names_cause(tmp_path, text, message):
    (tmp_path / "bad.py").write_text(text)
    with pytest.raises(UserError, match=message):
        parse_config([str(tmp_path / "bad.py")])


def test_every_field_appears_in_help_and_passes_through_torchrun():
    flags = [f"--{field}=1" for field in ALL_FIELDS]
    assert get_args_parser().parse_args(["train.py", *flags]).training_script_args == flags
    help_text = format_help(Config)
    assert [field for field in ALL_FIELDS if f"--{field}=" not in help_text] == []


@pytest.mark.parametrize("module", COMMANDS)
def test_command_prints_help_and_rejects_unknown_flag_without_traceback(module):
    def run_module(flag):
        command = [sys.executable, "-m", module, flag]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert "usage:" in run_module("--help").stdout
    result = run_module("--nonsense=1")
    assert result.returncode == 1 and result.stderr.startswith("error: unknown field 'nonsense'")
