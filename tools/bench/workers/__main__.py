"""Call one worker and print its result as JSON, for `Harness.run_worker`.

The arguments are MODULE:FUNCTION, its keyword arguments as JSON, and a device lock path or "".
"""

import json
import pkgutil
import sys
from contextlib import ExitStack

from common.errors import run_command


def main(argv: list[str]) -> None:
    worker_name, kwargs_json, lock_path = argv
    worker = pkgutil.resolve_name(worker_name)
    with ExitStack() as stack:
        metadata = {}
        if lock_path:
            from tools.bench.device_lock import lock_device

            uses_autotuning = "max-autotune" in kwargs_json  # which needs the GPU while compiling
            metadata["turns"] = stack.enter_context(lock_device(lock_path, uses_autotuning))
        result = worker(**json.loads(kwargs_json)) | metadata
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        result["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
    print("\nRESULT", json.dumps(result))


if __name__ == "__main__":
    run_command(main)
