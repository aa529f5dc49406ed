"""The Learner for online RL on a language model: sample, score, estimate, update."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from rlx.data.prompts import PromptSet
from rlx.models.architecture import Architecture
from rlx.models.network import Params, Weights
from rlx.online import forking
from rlx.online.collector import Collected, Collector
from rlx.online.curriculum import Curriculum, Tally
from rlx.online.sampled import StepRollout
from rlx.online.step import Step, Trained, steps_per_call
from rlx.online.update import Settings, State
from rlx.parallel import devices
from rlx.parallel.overlap import Underway
from rlx.rewards.built_in import completion_text
from rlx.rewards.keywords import numeric_columns
from rlx.rewards.verifier import as_bytes
from rlx.rollout.evaluation import Evaluator, NamedEvaluators
from rlx.rollout.results import optimised_result
from rlx.runs.record import Evaluation
from rlx.supervised.learner import Frozen, ModelLearner
from rlx.tasks.environment import Episode
from rlx.training.forking import Carried, Parent
from rlx.training.learner import Report


@dataclasses.dataclass
class OnlineLearner(ModelLearner):
    """The learner of a Recipe."""

    settings: Sequence[Settings]
    step: Step
    evaluator: Evaluator | NamedEvaluators
    prompts: PromptSet
    prompts_per_step: int
    advice: Callable[[list[dict[str, Any]]], list[str]]
    curriculum: Curriculum | None = None
    read_teacher: Callable[[], Params] | None = None

    def __post_init__(self) -> None:
        self._underway: dict[tuple[int, ...], Underway[Collected]] = {}  # By the members' steps.
        self._latest: tuple[Trained, dict[int, list[Episode]], Any]  # With the steps taken before it.

    @functools.cached_property
    def collector(self) -> Collector:
        members = (self.seeds, self.settings, self.stacked_settings)
        return Collector(self.step, *members, self.prompts, self.prompts_per_step, self.curriculum, self.columns)

    @functools.cached_property
    def columns(self) -> dict[str, np.ndarray] | None:
        """The numeric columns of the training rows, if the recipe needs them."""
        return numeric_columns(self.prompts.rows) if "columns" in self.settings[0].recipe.needs else None

    @property
    def looks_ahead(self) -> bool:
        """Whether later rollouts are sampled and scored while the device learns from this one."""
        return self.step.updater.staleness > 0

    @property
    def result_names(self) -> list[str]:
        prefixes = {name.removesuffix("pass@1") for name in self.evaluator.names if name.endswith("pass@1")}
        return [*self.evaluator.names, *(f"{prefix}reward" for prefix in sorted(prefixes))]

    @property
    def score(self) -> str:
        return optimised_result(self.step.grader.rewards, self.settings[0].composition)

    @property
    def has_fixed_reference(self) -> bool:
        recipe = self.settings[0].recipe
        return "reference" in recipe.needs and recipe.reset_reference_every is None

    @property
    def weight_shapes(self) -> Weights:
        return self.marked(self.step.updater.network.weight_shapes)

    def init(self, report: Report) -> tuple[Frozen, State]:
        frozen, state = self.first_state(report)
        return frozen, self.before_training(frozen, state, report)

    def first_state(self, report: Report) -> tuple[Frozen, State]:
        keys = np.stack([jax.random.PRNGKey(seed) for seed in self.seeds])
        frozen, params = self.place_weights(make(report) for make in self.first_weights)
        if self.read_teacher is not None:
            frozen["teacher"] = devices.place(devices.stack_members([self._marked_teacher(self.read_teacher())]))
        state = self.step.start(self.stacked_settings, params, keys)
        self._underway.clear()
        return frozen, state._replace(tallies=devices.stack_members([self._first_tallies] * len(self.seeds)))

    def before_training(self, frozen: Frozen, state: State, report: Report) -> State:
        tallies, state = state.tallies, state._replace(tallies=None)  # They stay on the host.
        for part in self.settings[0].recipe.parts:
            state = part.before_training(self, frozen, state, report)
        return state._replace(tallies=tallies)

    def fork(self, parent: Parent) -> Carried:
        return forking.carry(self, parent)

    def shapes(self) -> tuple[Frozen, State]:
        weights, teacher = self.weight_shapes, self.step.updater.teacher
        frozen = self.frozen_weights(weights)
        state = self.step.state_shapes(self.settings[0], weights.params)._replace(tallies=self._first_tallies)
        return frozen | ({"teacher": self._marked_teacher(teacher.shapes)} if teacher else {}), state

    def advance(
        self, frozen: Frozen, state: State, steps: int, members: Sequence[int]
    ) -> tuple[State, dict[str, np.ndarray]]:
        if self.curriculum or not self.step.grader.compiles:
            return self._advance_through_python(frozen, state, members)
        decoding, place = self.settings[0].decoding, self._place(state)
        most = steps_per_call(self.prompts_per_step * decoding.group_size * decoding.max_new_tokens)
        ids, counts = self.collector.next_prompt_ids(place, most), np.full(len(self.seeds), min(steps, most))
        state, results = self.step.repeat(self.stacked_settings, frozen, state, self._prompt_table, ids, counts)
        metrics, trained = jax.tree.map(lambda x: np.asarray(x)[:, :steps], results)
        self._latest = (trained, {}, place.step)
        return state, metrics

    def sampled(self, member: int, number: int) -> StepRollout:
        trained, episodes, first_steps = self._latest
        mine, step = jax.tree.map(lambda x: x[member, number], trained), int(first_steps[member]) + number + 1
        return StepRollout(mine, self.step.grader, self.prompts.rows, episodes.get(member, ()), step)

    def evaluate(self, frozen: Frozen, state: State, members: Sequence[int], report: Report) -> list[Evaluation]:
        progress = {index: self.collector.progress(state, index) for index in members}
        decoding, compositions = self.stacked_settings.decoding, [settings.composition for settings in self.settings]
        return self.evaluator(state.params, decoding, self.seeds, progress, report, frozen.get("base"), compositions)

    def explain(self, frozen: Frozen, state: State) -> tuple[list[Episode], dict[str, np.ndarray]]:
        """Play a lone member's next rollout of episodes, and return what a step would credit each token with."""
        underway = self._start_collecting(frozen, state, self._place(state), [0])
        assert underway is not None
        pool, _, played = underway.result()
        credit = self.step.explain(self.stacked_settings, frozen, state, pool)
        return played[0], devices.member({**credit, "success": pool.rollout.correct}, 0)

    def _advance_through_python(
        self, frozen: Frozen, state: State, members: Sequence[int]
    ) -> tuple[State, dict[str, np.ndarray]]:
        """Take one step only, so that a reward that raises leaves the caller a state to save."""
        place, state = self._place(state), state._replace(tallies=None)
        this = self._start_collecting(frozen, state, place, members)
        following = self._start_collecting(frozen, state, place, members, ahead=1)
        assert this is not None
        del self._underway[tuple(place.step.tolist())]
        collected = this.result(following)
        tallies = place.tallies and (place.tallies[1], self.collector.tallied(place.tallies[1], place.step, collected))
        with jax.profiler.TraceAnnotation("rlx/update"):
            state, results = self.step.learn(self.stacked_settings, frozen, state, collected.pool)
            if following is not None:  # Nothing here may wait for the device, which now has a whole step to do.
                drawn = place.prompts_drawn + self.collector.prompts_at_most
                later = place._replace(step=place.step + 1, prompts_drawn=drawn, tallies=tallies)
                following.finish(self._start_collecting(frozen, state, later, members, ahead=1))
            metrics, trained = jax.tree.map(lambda x: np.asarray(x)[:, None], results)
        self._latest = (trained, collected.episodes, place.step)
        return state._replace(tallies=tallies), metrics

    def _place(self, state: State) -> State:
        """Copy to the host all of the state that sampling and scoring need, besides the weights."""
        key, step, drawn, tallies = jax.tree.map(np.array, (state.key, state.step, state.prompts_drawn, state.tallies))
        return State({}, None, None, key, step, drawn, refitted=state.refitted, tallies=tallies)

    def _start_collecting(
        self, frozen: Frozen, state: State, place: State, members: Sequence[int], ahead: int = 0
    ) -> Underway[Collected] | None:
        """Return the work on the rollout of the step `ahead` of `place`, and start it unless that has been done."""
        if ahead:
            members = [m for m in members if self.looks_ahead and place.step[m] + ahead < self.settings[m].steps]
        steps = tuple((place.step + ahead).tolist())
        if steps not in self._underway and members:
            params, is_stale = state.params, self.step.updater.staleness > 0
            if is_stale:  # A copy, which outlasts the state.
                params = self.step.stale_weights(params, state.past, place.step, np.full(len(steps), ahead))
            drawn = place.prompts_drawn + ahead * self.collector.prompts_at_most
            sampler = place._replace(params=params, step=place.step + ahead, prompts_drawn=drawn, tallies=None)
            # A stale rollout's prompts are chosen while the one before it is still being scored.
            tally = place.tallies and place.tallies[ahead if is_stale else 1]
            self._underway[steps] = Underway(self.collector.rollout(frozen, sampler, tally, members))
        return self._underway.get(steps)

    def _marked_teacher(self, params: Params) -> Params:
        teacher = self.step.updater.teacher
        return self.marked(params) if teacher and isinstance(teacher.architecture, Architecture) else params

    @property
    def _first_tallies(self) -> tuple[Tally, Tally] | None:
        return (Tally.empty(len(self.prompts)),) * 2 if self.curriculum else None

    @functools.cached_property
    def _prompt_table(self) -> Any:
        """Every prompt's tokens, its bytes for a Verifier, and any columns, for steps that stay on the device."""
        tokens = self.prompts.encode(np.arange(len(self.prompts)))
        table = (tokens, as_bytes([completion_text(row["prompt"]) for row in self.prompts.rows]), self.columns)
        return devices.place(devices.stack_members([table] * len(self.seeds)))
