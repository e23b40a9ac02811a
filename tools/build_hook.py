"""Hatch build hook that copies the source under bos_override/ and rewrites its imports to match.

The checkout keeps nanoGPT's flat layout, and the wheel installs one top-level name instead of ten.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MODULES = ("attention", "model", "train", "sample")
PACKAGES = ("common", "config", "data", "engine", "runs", "analyze", "tools")
IMPORT_PATTERN = re.compile(
    rf"^( *from )((?:{'|'.join(MODULES + PACKAGES)})(?:\.[\w.]+)? import )", re.MULTILINE
)
COMMAND_PATTERN = re.compile(rf"python -m ((?:{'|'.join(PACKAGES)})\.)")  # in --help and messages


class SinglePackageBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError(
                "editable installs are not supported; run `make setup` and work in the checkout"
            )
        self.staging_directory = tempfile.TemporaryDirectory()
        root, staging_root = Path(self.root), Path(self.staging_directory.name)
        # Copy only directories with an __init__.py: data/ may contain users' datasets and scripts.
        init_files = [path for name in PACKAGES for path in (root / name).rglob("__init__.py")]
        sources = [root / f"{name}.py" for name in MODULES]
        sources += [path for init_file in init_files for path in init_file.parent.glob("*.py")]
        for source in sources:
            if source.samefile(__file__):
                continue
            target = staging_root / source.relative_to(root)
            target.parent.mkdir(parents=True, exist_ok=True)
            text = IMPORT_PATTERN.sub(r"\1bos_override.\2", source.read_text("utf-8"))
            target.write_text(COMMAND_PATTERN.sub(r"python -m bos_override.\1", text), "utf-8")
        (staging_root / "__init__.py").touch()
        build_data["force_include"][str(staging_root)] = "bos_override"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging_directory.cleanup()
