"""Commands built on the trainer: sweep, graft, export, bench and gpu_check."""

MODULE_PREFIX = __name__.removesuffix("tools")  # "bos_override." if installed, "" in a checkout
