"""Sweeps of training runs: jobs.py plans them, and resources.py allocates GPUs or cores."""
