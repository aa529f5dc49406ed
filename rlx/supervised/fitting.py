"""The compiled pieces of training on fixed examples. The warm start, SFT, DPO and reward models all run these."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rlx.models.network import Network, Params, Weights
from rlx.parallel import devices
from rlx.parallel.shards import plain_weights
from rlx.supervised.batches import Batch, Examples, step_batch
from rlx.supervised.objective import Objective, Outputs
from rlx.training.optimizer import Optimizer
from rlx.training.update import TrainState, update


class FitSettings(NamedTuple):
    """The options in which members may differ."""

    objective: Objective
    optimizer: Optimizer


class FitState(NamedTuple):
    params: Params
    optimizer: Any
    step: jax.Array
    # The reference's outputs for each training example, computed when that is first drawn.
    reference: Outputs | None = None
    has_reference: jax.Array | None = None


class Fitter:
    """The compiled functions of fitting, whose arrays have a member axis. `base` is None without LoRA."""

    def __init__(self, network: Network, microbatches: int) -> None:
        self.network, self.microbatches = network, microbatches
        self.start: Callable[..., Any] = devices.compile_step(self.start_one, donate=1)
        self.outputs: Callable[..., Any] = devices.compile_step(self._outputs)
        self.remember: Callable[..., Any] = devices.compile_step(self._remember, donate=0)
        self.update: Callable[..., Any] = devices.compile_step(self._update, donate=2)

    def start_one(self, settings: FitSettings, params: Params) -> FitState:
        return FitState(params, settings.optimizer.init(params), jnp.int32(0))

    def fit_alone(
        self,
        settings: FitSettings,
        weights: Weights,
        examples: Examples,
        rows: int,
        seed: int,
        steps: int,
        on_step: Callable[[int, float], None] = lambda step, loss: None,
    ) -> Params:
        """Make `steps` updates on `rows` examples each, outside any run. The weights have no member axis."""
        settings, (params, base) = devices.place(devices.stack_members([(settings, weights)]))
        state, (_, batch) = self.start(settings, params), step_batch(examples, rows, seed, 0)
        for step in range(1, steps + 1):
            state, metrics = self.update(settings, base, state, devices.stack_members([batch]), None)
            _, batch = step_batch(examples, rows, seed, step)  # While the device works.
            on_step(step, np.asarray(metrics["loss"]).item())
        return plain_weights(devices.member(state.params, 0))

    def _outputs(self, objective: Objective, base: Params | None, params: Params, batch: Batch) -> Outputs:
        return objective.outputs(self.network.over(base), params, batch, self.microbatches)

    def _remember(self, state: FitState, indices: jax.Array, outputs: Outputs) -> FitState:
        """Store the reference's outputs. Known ones stay, so that they do not depend on the batches they recur in."""
        assert state.has_reference is not None
        places = jnp.where(state.has_reference[indices], len(state.has_reference), indices)
        reference = jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), state.reference, outputs)
        return state._replace(reference=reference, has_reference=state.has_reference.at[indices].set(True))

    def _update(
        self, settings: FitSettings, base: Params | None, state: FitState, batch: Batch, indices: jax.Array | None
    ) -> tuple[FitState, dict[str, jax.Array]]:
        objective, lengths = settings.objective, batch.mask.sum(-1)
        reference, sequences = jax.tree.map(lambda x: x[indices], state.reference), objective.sequences(batch)

        def loss(by_token: Any) -> tuple[jax.Array, Outputs]:
            measured = objective.measure(objective.summed(by_token), reference, lengths, batch.wins)
            means = {name: x.sum() / jnp.maximum(objective.count(lengths).sum(), 1) for name, x in measured.items()}
            return means["loss"], means

        done = update(
            loss,
            functools.partial(objective.bind, self.network.over(base)),
            TrainState(state.params, state.optimizer),
            sequences,
            settings.optimizer,
            state.step,
            microbatches=self.microbatches,
            known=objective.stand_in(sequences),
        )
        return state._replace(**done.state._asdict(), step=state.step + 1), done.metrics
