"""Deferred handling of SIGTERM, SIGINT and SIGHUP, so that all ranks stop at the same step."""

import os
import signal

import torch.distributed as dist

from engine.distributed import DistributedContext

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class StopRequested(Exception):
    """Some rank received a stop signal. Every rank raises this at the same point."""


class SignalHandler:
    """Records the stop signals that arrive between `defer_signals` and `restore_handlers`."""

    def __init__(self, context: DistributedContext) -> None:
        self.context, self.was_signaled, self.parent_pid = context, False, os.getppid()
        self.original_handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}

    def defer_signals(self) -> None:
        for number, handler in self.original_handlers.items():
            if handler != signal.SIG_IGN:  # which nohup sets
                signal.signal(number, self.handle_signal)

    def restore_handlers(self) -> None:
        for number, handler in self.original_handlers.items():
            signal.signal(number, handler)

    def handle_signal(self, *_: object) -> None:
        self.was_signaled = True

    def raise_if_stopped(self) -> None:
        is_orphaned = dist.is_torchelastic_launched() and os.getppid() != self.parent_pid
        if self.context.all_reduce_any(self.was_signaled or is_orphaned):
            raise StopRequested
