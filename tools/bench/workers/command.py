"""The worker that runs another command."""

import runpy
import sys

from tools.bench.workers import Result


def run_module(module: str, argv: list[str]) -> Result:
    """Run `python -m module *argv` in this process, so that the device lock applies to it."""
    sys.argv = [module, *argv]
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as system_exit:
        if system_exit.code:
            raise
    return {}
