"""A micro-batch on the mock GPU, with the precision, kernel and compiler of a real run."""

from mock_gpu import CUDA, FAKE, make_fake_model, make_fake_tensor

import torch

from engine.kernels import choose_kernel, compile_loss, parse_flex_options
from engine.precision import choose_dtype, make_autocast

# All mechanisms in one model, so that one compilation covers them.
ALL_MECHANISMS = "bos_override llama --slot=kv_bias --gated_attention --qk_norm --sandwich_norm"
ALL_MECHANISMS += " --xsa --gated_norm"


class MockStep:
    def __init__(self, cfg, model):
        torch.compiler.reset()
        torch.set_float32_matmul_precision("high")
        self.cfg, self.model = cfg, make_fake_model(model)
        self.dtype = choose_dtype(cfg.dtype, CUDA)
        self.kernel = choose_kernel(cfg, CUDA)
        self.loss_fn, self.stance = compile_loss(cfg, self.model), "default"

    def make_inputs(self, batch):
        """Return `batch` on the mock GPU, and a new mask for it."""
        batch = make_fake_tensor(batch)
        with FAKE:
            mask = self.model.mask(batch[:, :-1], self.kernel)
        return batch, mask._replace(flex_options=parse_flex_options(self.cfg))

    def compute_loss_and_gradients(self, batch, mask, grad_scale):
        """Raise if any call after the first recompiles."""
        grad_scale = make_fake_tensor(grad_scale)
        with FAKE, torch.enable_grad(), torch.compiler.set_stance(self.stance):
            with make_autocast(CUDA, self.dtype):
                loss = self.loss_fn(self.model, batch, mask, self.cfg.loss_chunk, grad_scale)
            gradients = torch.autograd.grad(loss, list(self.model.parameters()), grad_scale)
        self.stance = "fail_on_recompile"
        return loss, gradients
