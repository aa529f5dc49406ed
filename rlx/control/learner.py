"""The Learner for any control Algorithm: whole steps in one compiled loop, for any number of seeds."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from rlx.control import forking
from rlx.control.algorithm import Algorithm, Metrics, State
from rlx.control.world import World, strongly_typed
from rlx.parallel import devices
from rlx.parallel.members import repeat
from rlx.runs.record import Evaluation
from rlx.statistics import standard_error
from rlx.training.forking import Carried, Parent
from rlx.training.learner import Report

_MAX_STEPS_PER_CALL = 256
_DATA, _START, _EVALUATION = (2**31 - n for n in (1, 2, 3))  # Training folds its step number into the same key.


class Program:
    """The compiled functions of a run. They take and return arrays with a member axis."""

    def __init__(self, world: World, episodes: int) -> None:
        self.world, self.episodes = world, episodes
        self.start: Callable[..., Any] = self.compile(self.start_one)
        self.repeat: Callable[..., Any] = self.compile(self._repeat, donate=2)
        self.evaluate: Callable[..., Any] = self.compile(self.evaluate_one)

    def compile(self, function: Callable[..., Any], donate: int | None = None) -> Callable[..., Any]:
        """Compile a function of one member that acts in the world."""
        if not self.world.is_gymnasium:
            return devices.compile_step(function, donate=donate)
        # Nothing is donated, so that the state can still be saved if the environment fails.
        compiled = jax.jit(functools.partial(devices.for_each_member, function))

        def call(*arguments: Any) -> Any:
            with self.world.running() as device:
                return jax.block_until_ready(compiled(jax.device_put(arguments, device)))

        return call

    def start_one(self, algorithm: Algorithm, given: Any, key: jax.Array) -> tuple[Any, State]:
        data = algorithm.fixed_data(self.world.replace(data=given), jax.random.fold_in(key, _DATA))
        state = algorithm.init(self.world.replace(data=data), jax.random.fold_in(key, _START))
        state = jax.tree.map(strongly_typed, state)
        return {"data": data}, {**state, "key": key, "step": jnp.int32(0)}

    def evaluate_one(self, algorithm: Algorithm, frozen: Any, state: State) -> dict[str, jax.Array]:
        key = jax.random.fold_in(state["key"], _EVALUATION)
        return algorithm.evaluate(self.world.replace(**frozen), state, key, self.episodes)

    def _repeat(self, algorithm: Algorithm, frozen: Any, state: State, count: jax.Array) -> tuple[State, Metrics]:
        def one_step(state: State) -> tuple[State, Metrics]:
            key = jax.random.fold_in(state["key"], state["step"])
            changed, metrics = algorithm.step(self.world.replace(**frozen), state, key)
            return {**state, **changed, "step": state["step"] + 1}, metrics

        return repeat(one_step, state, count, _MAX_STEPS_PER_CALL)


@dataclasses.dataclass
class ControlLearner:
    seeds: Sequence[int]
    algorithms: Sequence[Algorithm]
    given: Sequence[Any]  # A user's data, or None.
    program: Program
    score: str = "return"
    by_member: ClassVar[tuple[str, ...]] = ("seeds", "algorithms", "given")

    @classmethod
    def of(cls, algorithm: Algorithm, world: World, seeds: Sequence[int], episodes: int = 128) -> "ControlLearner":
        """Make a learner that trains in memory, with no run folder."""
        with world.running():
            algorithm.check(world)
        given, count = algorithm.read_data(world), len(seeds)
        return cls(seeds, [algorithm] * count, [given.arrays if given else None] * count, Program(world, episodes))

    @functools.cached_property
    def result_names(self) -> list[str]:
        return [*jax.eval_shape(self.program.evaluate_one, self.algorithms[0], *self.shapes())]

    def init(self, report: Report) -> tuple[Any, State]:
        keys = np.stack([jax.random.PRNGKey(seed) for seed in self.seeds])
        return self.program.start(self._algorithms, devices.stack_or_share(self.given), keys)

    def shapes(self) -> tuple[Any, State]:
        return jax.eval_shape(self.program.start_one, self.algorithms[0], self.given[0], jax.random.PRNGKey(0))

    def fork(self, parent: Parent) -> Carried:
        return forking.carry(self, parent)

    def advance(self, frozen: Any, state: State, steps: int, members: Sequence[int]) -> tuple[State, Metrics]:
        steps = min(steps, _MAX_STEPS_PER_CALL)
        state, metrics = self.program.repeat(self._algorithms, frozen, state, np.full(len(self.seeds), steps))
        return state, {name: np.asarray(values)[:, :steps] for name, values in metrics.items()}

    def evaluate(self, frozen: Any, state: State, members: Sequence[int], report: Report) -> list[Evaluation]:
        results = self.program.evaluate(self._algorithms, frozen, state)
        return [Evaluation(self.summarize(devices.member(results, index)), []) for index in members]

    def sampled(self, member: int, number: int) -> None:
        return None

    def advice(self, recent: list[dict[str, Any]]) -> list[str]:
        return []

    def summarize(self, results: dict[str, np.ndarray]) -> dict[str, Any]:
        summed: dict[str, Any] = {"n": self.program.episodes}
        for name in sorted(results, key=lambda name: name != self.score):
            values = results[name].astype(float)
            summed[name] = values.mean().item()
            if values.ndim:
                summed[f"{name}_stderr"] = float(standard_error(values.ravel()))
        return summed

    @functools.cached_property
    def _algorithms(self) -> Algorithm:
        return devices.place(devices.stack_members(self.algorithms))
