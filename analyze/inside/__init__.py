"""Analysis of one model's internals: massive activations, figures and stress tests."""
