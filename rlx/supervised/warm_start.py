"""The SFT that comes before a run, with a schedule of its own and no log."""

import dataclasses
import functools
import math
from typing import Any

import optax

from rlx.errors import Diverged
from rlx.models.network import Network, Params, Weights, mark_sharded
from rlx.models.source import ModelSource
from rlx.rollout.problem import ModelInputs
from rlx.supervised.batches import Examples
from rlx.supervised.demonstrations import Demonstrations
from rlx.supervised.fitting import FitSettings, Fitter
from rlx.supervised.objective import SFT
from rlx.training.learner import Report
from rlx.training.memory import BatchShape, microbatches_to_fit
from rlx.training.optimizer import Optimizer
from rlx.training.options import ModelOptions

BATCH_ROWS = 64


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """A warm start: `steps` updates of Adam, whose learning rate rises to `lr` and then falls to 0 along a cosine."""

    fitter: Fitter
    examples: Examples
    steps: int
    lr: float
    shards_weights: bool = False

    def run(self, weights: Weights, seed: int, report: Report) -> Params:
        """Train one seed at a time, even in a sweep: over this many steps, any other rounding gives other weights."""

        def watch(step: int, loss: float) -> None:
            if not math.isfinite(loss):
                raise Diverged(f"the loss is not finite at warm-start step {step}: lower --warm-start-lr")
            report("warm start", step, self.steps, {"loss": loss})

        weights = mark_sharded(weights) if self.shards_weights else weights
        return self.fitter.fit_alone(self._settings, weights, self.examples, BATCH_ROWS, seed, self.steps, watch)

    @functools.cached_property
    def _settings(self) -> FitSettings:
        schedule = optax.warmup_cosine_decay_schedule(0, self.lr, self.steps // 20, self.steps)
        adam = optax.adam(schedule, b2=0.99)  # It goes element by element, and so suits sharded weights.
        return FitSettings(SFT(), Optimizer(None, None, None, None, 1.0, "constant", custom=adam))


def first_weights(
    model: ModelSource, network: Network, warm_start: WarmStart | None, seed: int, report: Report
) -> Weights:
    params = model.params(seed)
    if warm_start and warm_start.fitter.network.lora:
        return Weights(warm_start.run(Weights(network.init(seed), params), seed, report), params)
    params = warm_start.run(Weights(params), seed, report) if warm_start else params
    return Weights(network.init(seed), params) if network.lora else Weights(params)


def build_warm_start(options: ModelOptions, examples: Any, inputs: ModelInputs, shards: bool) -> WarmStart | None:
    if not options.warm_start_steps:
        return None
    # An adapter needs a model to adapt, so random weights are first trained whole.
    network = options.network(inputs.model)
    network = network if inputs.model.read_params else dataclasses.replace(network, lora=None)
    prompt_tokens, new_tokens = examples.longest
    shape = BatchShape(prompt_tokens, new_tokens, BATCH_ROWS, 1)
    fitter = inputs.shared.once(Fitter, network, microbatches_to_fit(network, shape))
    if isinstance(examples, Demonstrations) and (share := examples.share_cut_short(BATCH_ROWS)):
        or_turn = " or --max-turn-tokens" if examples.dialogue else ""
        inputs.display.warn(f"about {share:.0%} of the demonstrations are longer than --max-new-tokens{or_turn}")
    return inputs.shared.once(WarmStart, fitter, examples, options.warm_start_steps, options.warm_start_lr, shards)
