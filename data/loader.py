"""Training batches. A sequence has block_size + 1 tokens: the inputs and their targets."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from config.schema import Config
from data.corpus import Positions, Split
from data.tokenizer import Tokens


class Loader:
    """One rank's slice of each global batch, which is a pure function of the seed and the step."""

    def __init__(
        self, split: Split, cfg: Config, rank: int = 0, world_size: int = 1, offset: int = 0
    ) -> None:
        """`offset`, in sequences, lets a branch with another batch size continue its parent."""
        split.require_one_sequence(cfg.block_size)
        self.split, self.cfg, self.offset = split, cfg, offset
        local_batch_size = cfg.global_batch_size // world_size
        self.rank_slice = slice(rank * local_batch_size, (rank + 1) * local_batch_size)
        self.starts = (
            split.find_sequence_starts(cfg.block_size, cfg.keep_tails) if cfg.bos_rows else None
        )
        self.get_epoch_starts = functools.lru_cache(maxsize=1)(self.shuffle_starts)
        self.executor = ThreadPoolExecutor(1)
        self.prefetched: dict[int, Future[Tokens]] = {}

    def __getitem__(self, step: int) -> Tokens:
        """Return the batch of `step`, and prefetch the next one in the background."""
        future = self.prefetched.pop(step, None)
        batch = future.result() if future else self.read_batch(step)
        self.prefetched = {step + 1: self.executor.submit(self.read_batch, step + 1)}
        return batch

    def read_batch(self, step: int) -> Tokens:
        batch_size, length = self.cfg.global_batch_size, self.cfg.block_size + 1
        if self.starts is None:  # random windows, as in nanoGPT
            rng = np.random.RandomState([self.cfg.seed, step])
            starts = rng.randint(len(self.split) - length + 1, size=batch_size, dtype=np.int64)
            return self.split.read(starts[self.rank_slice], length)
        global_indices = self.offset + step * batch_size + np.arange(batch_size)[self.rank_slice]
        epochs, indices = np.divmod(global_indices, len(self.starts))
        parts = [self.get_epoch_starts(e)[indices[epochs == e]] for e in np.unique(epochs)]
        return self.split.read(np.concatenate(parts), length, force_bos=True)

    def count_epochs(self, step: int) -> float:
        """Return how often, on average, a token has been a target after `step` steps."""
        sequence_count = self.offset + step * self.cfg.global_batch_size
        return sequence_count * self.cfg.block_size / self.reachable_token_count

    @functools.cached_property
    def reachable_token_count(self) -> int:
        """The number of tokens that some sequence has as a target."""
        if self.starts is None or self.cfg.keep_tails:
            return len(self.split)
        gaps = np.diff(self.starts, append=self.starts[0] + len(self.split))
        return int(np.minimum(gaps, self.cfg.block_size).sum())

    def shuffle_starts(self, epoch: int) -> Positions:
        assert self.starts is not None
        return np.random.RandomState([self.cfg.seed, epoch]).permutation(self.starts)
