"""The benchmark: jobs.py defines each comparison, and workers/ contains the code that is timed."""
