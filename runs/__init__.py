"""Persistent state: run directories, checkpoints, pretrained weights, and how a run starts."""
