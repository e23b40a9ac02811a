"""One training step: the device, distributed setup, kernels, precision, the loss and optimizers."""
