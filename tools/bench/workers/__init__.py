"""Benchmark workers: functions that each run in a new process, to isolate their peak memory.

Libraries are imported inside each worker, so that its time and memory exclude other workers'.
"""

from typing import Any

Result = dict[str, Any]
