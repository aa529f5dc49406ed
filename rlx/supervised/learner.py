"""The Learner for any Objective on fixed examples."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from rlx.generation.decoding import Decoding
from rlx.models.network import Params, Weights, mark_sharded
from rlx.parallel import devices
from rlx.rewards.keywords import TrainerState
from rlx.runs.record import Evaluation
from rlx.supervised.batches import Examples, stack_batches, step_batch
from rlx.supervised.evaluation import HeldOut
from rlx.supervised.fitting import FitSettings, FitState, Fitter
from rlx.supervised.objective import Objective
from rlx.training.forking import NEW_OPTIMIZER, NEW_REFERENCE, Carried, Parent, as_parts, from_parts
from rlx.training.learner import Report

Frozen = dict[str, Params]  # The "base" of a LoRA adapter, and a "reference" that never changes.


@dataclasses.dataclass
class ModelLearner:
    """What the learners of language models share. Each member has the seed, settings and first weights at its index."""

    seeds: Sequence[int]
    settings: Sequence[Any]
    first_weights: Sequence[Callable[[Report], Weights]]
    shards_weights: bool = dataclasses.field(default=False, kw_only=True)
    by_member: ClassVar[tuple[str, ...]] = ("seeds", "settings", "first_weights")

    @property
    def has_fixed_reference(self) -> bool:
        raise NotImplementedError

    @functools.cached_property
    def stacked_settings(self) -> Any:
        """The members' settings as one tree on the devices, with a member axis."""
        return devices.place(devices.stack_members(self.settings))

    def marked(self, weights: Any) -> Any:
        """Mark the weights that the devices share out. All that is made from them follows, such as a critic."""
        return mark_sharded(weights) if self.shards_weights else weights

    def frozen_weights(self, first: Weights) -> Frozen:
        """Choose the weights that never change. With LoRA the reference is the first adapter, over the same base."""
        reference = {"reference": first.params} if self.has_fixed_reference else {}
        return ({"base": first.base} if first.base else {}) | reference

    def place_weights(self, each: Iterator[Weights]) -> tuple[Frozen, Params]:
        """Put the members' first weights on the devices, as those that are frozen and those that are trained."""
        each = map(self.marked, each)
        first = [next(each)]
        first += (devices.share_equal_leaves(weights, first[0]) for weights in each)
        frozen = devices.place(devices.stack_or_share([self.frozen_weights(weights) for weights in first]))
        return frozen, devices.place(devices.stack_members([weights.params for weights in first]))


@dataclasses.dataclass
class FitLearner(ModelLearner):
    """The learner of an Objective."""

    settings: Sequence[FitSettings]
    fitter: Fitter
    examples: Examples
    held_out: HeldOut
    rows_per_step: int
    sampler: tuple[Any, Decoding] | None = None  # On a task, an evaluator of the model's own completions.

    def __post_init__(self) -> None:
        self._held_out_reference: Any = None

    @property
    def objective(self) -> Objective:
        return self.settings[0].objective

    @property
    def has_fixed_reference(self) -> bool:
        return self.objective.needs_reference

    @property
    def score(self) -> str:
        return self.objective.score

    @functools.cached_property
    def result_names(self) -> list[str]:
        batch = self.examples.batch(np.arange(1), np.random.default_rng(0))
        outputs = jax.tree.map(lambda x: np.zeros((1, *x.shape[1:]), x.dtype), self._output_shapes)
        reference = outputs if self.objective.needs_reference else None
        names = [*jax.eval_shape(self.objective.measure, outputs, reference, batch.mask.sum(-1), batch.wins)]
        names += self.objective.set_metrics(outputs, reference, getattr(self.examples, "examples", [])[:1])
        return names + (self.sampler[0].names if self.sampler else [])

    @property
    def weight_shapes(self) -> Weights:
        return self.marked(self.fitter.network.weight_shapes)

    def init(self, report: Report) -> tuple[Frozen, FitState]:
        frozen, params = self.place_weights(self._with_head(make(report)) for make in self.first_weights)
        memory = jax.tree.map(lambda x: np.zeros((len(self.seeds), *x.shape), x.dtype), self._memory_shapes)
        return frozen, self.fitter.start(self.stacked_settings, params)._replace(**devices.place(memory))

    def shapes(self) -> tuple[Frozen, FitState]:
        first = self._with_head(self.weight_shapes)
        state = jax.eval_shape(self.fitter.start_one, self.settings[0], first.params)
        return self.frozen_weights(first), state._replace(**self._memory_shapes)

    def fork(self, parent: Parent) -> Carried:
        like = self.shapes()
        shapes, memory = as_parts(*like), self._memory_shapes
        fresh = parent.missing(shapes) | (parent.changed & {"optimizer"})
        fresh |= set(memory if parent.changed else ())  # The reference's outputs are worked out again as needed.

        def read(report: Report) -> tuple[Frozen, FitState]:
            parts = parent.read({name: x for name, x in shapes.items() if name not in fresh})
            first = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), memory) | {"frozen.reference": parts["params"]}
            if "optimizer" in fresh:
                placed = devices.place(devices.stack_members([parts["params"]]))
                first["optimizer"] = devices.member(self.fitter.start(self.stacked_settings, placed).optimizer, 0)
            return from_parts(first | parts, *like)

        notes = {"optimizer": NEW_OPTIMIZER, "frozen.reference": NEW_REFERENCE.format(step=parent.step)}
        return Carried([text for name, text in notes.items() if name in fresh], read)

    def advance(
        self, frozen: Frozen, state: FitState, steps: int, members: Sequence[int]
    ) -> tuple[FitState, dict[str, np.ndarray]]:
        firsts, base, record = np.asarray(state.step).tolist(), frozen.get("base"), []
        known = None if state.has_reference is None else np.array(state.has_reference)
        for done in range(steps):
            starts = zip(self.seeds, firsts, strict=True)
            drawn = [step_batch(self.examples, self.rows_per_step, seed, first + done) for seed, first in starts]
            indices, batch = np.stack([x for x, _ in drawn]), stack_batches([x for _, x in drawn])
            if known is not None and not np.take_along_axis(known, indices, 1).all():
                outputs = self.fitter.outputs(self.stacked_settings.objective, base, frozen["reference"], batch)
                state = self.fitter.remember(state, indices, outputs)
                np.put_along_axis(known, indices, True, 1)
            state, metrics = self.fitter.update(self.stacked_settings, base, state, batch, indices)
            record.append(metrics)
        return state, jax.tree.map(lambda *xs: np.stack(xs, 1), *jax.device_get(record))

    def evaluate(self, frozen: Frozen, state: FitState, members: Sequence[int], report: Report) -> list[Evaluation]:
        objective, base = self.stacked_settings.objective, frozen.get("base")
        if "reference" in frozen and self._held_out_reference is None:
            # With the policy's member axis it runs the policy's very program, so that equal weights tie exactly.
            like_policy = jax.tree.map(
                lambda x, like: jax.numpy.broadcast_to(x, like.shape), frozen["reference"], state.params
            )
            self._held_out_reference = self.held_out.outputs(objective, base, like_policy, report)[0]
        found = self.held_out.outputs(objective, base, state.params, report)
        evaluations = [
            self.held_out.results(self.settings[n].objective, *devices.member((found, self._held_out_reference), n))
            for n in members
        ]
        if self.sampler is None:
            return evaluations
        evaluator, decoding = self.sampler[0], devices.stack_members([self.sampler[1]] * len(self.seeds))
        sampled = evaluator(state.params, decoding, self.seeds, dict.fromkeys(members, TrainerState()), report, base)
        return [Evaluation(a.results | b.results, b.samples) for a, b in zip(evaluations, sampled, strict=True)]

    def sampled(self, member: int, number: int) -> None:
        return None

    def advice(self, recent: list[dict[str, Any]]) -> list[str]:
        return []

    def _with_head(self, first: Weights) -> Weights:
        return first._replace(params=self.objective.head(self.fitter.network.architecture.width) | first.params)

    @functools.cached_property
    def _output_shapes(self) -> Any:
        batch, first = self.examples.batch(np.arange(1), np.random.default_rng(0)), self._with_head(self.weight_shapes)
        network = self.fitter.network
        return jax.eval_shape(lambda x: self.objective.outputs(network.over(x.base), x.params, batch), first)

    @property
    def _memory_shapes(self) -> dict[str, Any]:
        if not self.objective.needs_reference:
            return {}
        count = len(self.examples)
        reference = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), self._output_shapes)
        return {"reference": reference, "has_reference": jax.ShapeDtypeStruct((count,), bool)}
