"""The mutable state of training. Batches and dropout follow from the seed and the step."""

from dataclasses import dataclass

from torch import Tensor

from engine.consistency_checks import check_model_interface
from engine.distributed import DistributedContext
from engine.memory import require_training_memory
from engine.optimizer import Optimizer
from engine.precision import LossScaler
from model import GPT
from runs.initialization import StartingPoint
from runs.model_loading import build_model, load_initial_weights


@dataclass
class TrainState:
    model: GPT
    optimizer: Optimizer
    step: int = 0  # the number of finished optimizer steps
    tokens: int = 0

    def list_tensors(self) -> list[Tensor]:
        return [*self.model.state_dict().values(), *self.optimizer.list_tensors()]

    def count_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.list_tensors())


def init_train_state(start: StartingPoint, context: DistributedContext) -> TrainState:
    """Build the model and optimizer, load any checkpoint on rank 0, and broadcast the result."""
    cfg = start.info.config
    require_training_memory(cfg, start.model_config.vocab_size, context.device)
    model = build_model(start.model_config, cfg.seed).to(context.device)
    optimizer = Optimizer(model, cfg, context)

    def load_checkpoint() -> LossScaler:
        if checkpoint := start.checkpoint:
            load_initial_weights(model, checkpoint, cfg)
            optimizer.load_state_dict(checkpoint.optimizer)
            checkpoint.model.clear()  # frees the loaded copies
            checkpoint.optimizer.clear()
        return optimizer.scaler

    optimizer.scaler = context.call_on_master(load_checkpoint)
    state = TrainState(model, optimizer, start.step, start.tokens)
    context.broadcast_tensors(state.list_tensors())  # also from scratch: CPUs may round differently
    check_model_interface(model)
    return state
