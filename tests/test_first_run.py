"""Device and kernel selection on a GPU machine, with mocks of nvidia-smi and torch.cuda."""

import os
import shutil
import sysconfig
from unittest.mock import Mock

from common.errors import UserError

import pytest
import torch

from config.parse import parse_config
from engine.device import choose_device
from engine.kernels import choose_kernel, parse_flex_options, require_build_tools
from tools import gpu_check

CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


def install_mock_gpu(
    monkeypatch, directory, driver="580.65", capability=(8, 0), cuda_version="13.2", available=True
):
    """Put a mock nvidia-smi in `directory` and on PATH, and patch torch.cuda to match."""
    (directory / "nvidia-smi").write_text(f"#!/bin/sh\necho '0, GPU-a, 1, {driver}, Mock GPU'")
    (directory / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    return_values = {"is_available": available, "device_count": int(available), "set_device": None}
    return_values |= {"get_arch_list": CUDA_13_ARCHITECTURES, "get_device_name": "Mock GPU"}
    for name, value in (return_values | {"get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=value))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"driver": "535.104", "available": False}, "driver 580 or later.* has 535.104.*CUDA 12.6"),
        ({"cuda_version": None, "available": False}, "built for CPUs only"),
        ({"capability": (13, 0)}, "no kernels for the Mock GPU .*install a later torch"),
        ({"capability": (7, 0)}, "no kernels for the Mock GPU .compute capability 7.0.*CUDA 12.6"),
    ],
    ids=["old_driver", "cpu_build", "new_gpu", "old_gpu"],
)
def test_choose_device_rejects_unusable_gpu(monkeypatch, tmp_path, options, message):
    install_mock_gpu(monkeypatch, tmp_path, **options)
    with pytest.raises(UserError, match=message):
        choose_device("auto")
    assert choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto").type == "cpu"


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (12, 1)])
def test_choose_device_accepts_gpu_with_compatible_binary(monkeypatch, tmp_path, capability):
    install_mock_gpu(monkeypatch, tmp_path, capability=capability)
    assert choose_device("auto") == torch.device("cuda", 0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs CUDA to be unavailable")
def test_gpu_check_rejects_unusable_gpu_without_cpu_fallback(monkeypatch, tmp_path):
    # Worker processes inherit the mock nvidia-smi, and import an unpatched torch.
    install_mock_gpu(monkeypatch, tmp_path, driver="535.104")
    with pytest.raises(UserError, match="--device=cpu"):
        gpu_check.main([f"--json={tmp_path}/results.json"])


@pytest.mark.parametrize(
    ("device_type", "capability", "flags", "expected"),
    [
        ("cuda", (8, 0), "bos_override", "flex"),
        ("cuda", (7, 5), "bos_override", "sdpa"),
        ("cuda", (8, 0), "baseline", "sdpa"),
        ("cuda", (8, 0), "bos_override --dropout=0.1", "sdpa"),
        ("cuda", (8, 0), "bos_override --n_head=96", "sdpa"),
        ("cpu", None, "bos_override", "bands"),
        ("cpu", None, "bos_override --compile=false", "sdpa"),
    ],
)
def test_choose_kernel_reports_fallback_and_rejects_unsupported_flex(
    monkeypatch, tmp_path, capsys, device_type, capability, flags, expected
):
    install_mock_gpu(monkeypatch, tmp_path, capability=capability)
    device = torch.device(device_type)
    assert choose_kernel(parse_config(flags.split()), device) == expected
    if expected == "sdpa" and "--" in flags:
        assert ("slower" in capsys.readouterr().out) == (device_type == "cuda")
        with pytest.raises(UserError, match="kernel=flex"):
            choose_kernel(parse_config([*flags.split(), "--kernel=flex"]), device)


def test_parse_flex_options_converts_types():
    cfg = parse_config(["--flex_options=BACKEND=FLASH fwd_BLOCK_M=64 PRESCALE_QK=true"])
    assert parse_flex_options(cfg) == {"BACKEND": "FLASH", "fwd_BLOCK_M": 64, "PRESCALE_QK": True}


def test_build_tools_check_names_missing_compiler_and_header(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: name == "g++")
    require_build_tools(torch.device("cpu"))
    monkeypatch.setattr(sysconfig, "get_config_var", lambda _: str(tmp_path))
    with pytest.raises(UserError, match=r"needs a C compiler .* and Python\.h"):
        require_build_tools(torch.device("cuda"))
