"""When freed memory goes back to the operating system."""

import ctypes
import gc
import mmap
import platform

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
MADV_PAGEOUT = 21


def retain_freed_memory(any_size: bool = False) -> None:
    """Stop glibc from unmapping large tensors, which costs a page fault on every reuse.

    `any_size` includes those over 32 MiB. That suits only training, whose steps all allocate the
    same sizes: in other commands the heap would fragment, and grow with every batch.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, -1)
        mallopt(M_MMAP_THRESHOLD, 2**25)
        mallopt(M_MMAP_MAX, 0 if any_size else 2**16)


def release_freed_memory() -> None:
    """Collect garbage and empty the allocators' caches, as between two models."""
    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def release_pages(address: int, size: int) -> None:
    """Advise Linux to page out the `size` bytes at `address`. Their content stays valid."""
    offset = address % mmap.PAGESIZE
    start, length = ctypes.c_void_p(address - offset), ctypes.c_size_t(size + offset)
    ctypes.CDLL(None).madvise(start, length, MADV_PAGEOUT)
