"""Analysis: inside/ inspects the internals of one model, and compare/ compares training runs.

Both build on the modules here, which wrap a model as a `Subject`, trace its activations and compute
metrics from the trace. The commands are figures, evaluate and report.
"""
