"""fp16's dynamic loss scale."""

import torch
from megatron.core.optimizer import ChainedOptimizer

from kubetron_trainer.storage.checkpoint_store import LossScale


class LossScaler:
    """Keeps Megatron's scalers as one.

    The dense and the expert optimizer have one each, which heeds only its own overflows. But the first
    alone scales the loss, so once they differed the experts' gradients would be divided by the wrong scale.
    """

    def __init__(self, optimizer: ChainedOptimizer) -> None:
        self._scalers = [part.grad_scaler for part in optimizer.chained_optimizers]
        self.state = self._read()

    def update(self, *, overflowed: bool) -> None:
        self._write(self.state)
        self._scalers[0].update(overflowed)
        self.state = self._read()
        self._write(self.state)

    def resume(self, saved: LossScale) -> None:
        """Within the recipe's settings, which may have been edited."""
        scaler = self._scalers[0]
        self.state = LossScale(
            scale=max(saved.scale, float(scaler.min_scale)),
            good_steps=min(saved.good_steps, scaler.growth_interval - 1),
            overflows_left=min(saved.overflows_left, scaler.hysteresis),
        )
        self._write(self.state)

    @property
    def can_fall(self) -> bool:
        return self.state.scale > float(self._scalers[0].min_scale)

    def _read(self) -> LossScale:
        state = self._scalers[0].state_dict()
        return LossScale(
            scale=float(state["scale"]),
            good_steps=state["growth_tracker"],
            overflows_left=state["hysteresis_tracker"],
        )

    def _write(self, state: LossScale) -> None:
        trackers = {"growth_tracker": state.good_steps, "hysteresis_tracker": state.overflows_left}
        for scaler in self._scalers:
            scaler.load_state_dict({"scale": torch.tensor([state.scale]), **trackers})
