"""The Learner for online RL on a language model: sample, score, estimate, update."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from rlx.data.prompts import PromptSet
from rlx.models.base import Prompts
from rlx.models.network import Weights
from rlx.online.step import MAX_STEPS_PER_CALL, Pool, Round, Step
from rlx.online.update import Settings, State
from rlx.parallel import devices
from rlx.rewards.built_in import completion_text
from rlx.rewards.keywords import TrainerState
from rlx.rewards.verifier import as_bytes
from rlx.rollout.dialogue import Dialogue
from rlx.rollout.episodes import play
from rlx.rollout.evaluation import Evaluator, NamedEvaluators
from rlx.rollout.results import optimised_result
from rlx.runs.record import Evaluation
from rlx.supervised.learner import Frozen, ModelLearner
from rlx.tasks.environment import Episode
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
        return self.step.updater.network.weight_shapes

    def init(self, report: Report) -> tuple[Frozen, State]:
        keys = np.stack([jax.random.PRNGKey(seed) for seed in self.seeds])
        frozen, params = self.place_weights(make(report) for make in self.first_weights)
        state = self.step.start(self.stacked_settings, params, keys)
        for part in self.settings[0].recipe.parts:
            state = part.before_training(self, frozen, state, report)
        return frozen, state

    def shapes(self) -> tuple[Frozen, State]:
        return self.frozen_weights(self.weight_shapes), self.step.state_shapes(self.settings[0])

    def advance(
        self, frozen: Frozen, state: State, steps: int, members: Sequence[int]
    ) -> tuple[State, dict[str, np.ndarray]]:
        if not self.step.grader.compiles:
            return self._advance_through_python(frozen, state, members)
        steps = min(steps, MAX_STEPS_PER_CALL)
        ids = self._next_prompt_ids(state, MAX_STEPS_PER_CALL)
        counts = np.full(len(self.seeds), steps)
        state, metrics = self.step.repeat(self.stacked_settings, frozen, state, self._prompt_table, ids, counts)
        return state, {name: np.asarray(values)[:, :steps] for name, values in metrics.items()}

    def evaluate(self, frozen: Frozen, state: State, members: Sequence[int], report: Report) -> list[Evaluation]:
        progress = {index: self._progress(state, index) for index in members}
        decoding, compositions = self.stacked_settings.decoding, [settings.composition for settings in self.settings]
        return self.evaluator(state.params, decoding, self.seeds, progress, report, frozen.get("base"), compositions)

    def explain(self, frozen: Frozen, state: State) -> tuple[list[Episode], dict[str, np.ndarray]]:
        """Play a lone member's next rollout of episodes, and return what a step would credit each token with."""
        pool, played = self.collect(frozen, state, self._next_prompt_ids(state, 1)[:, 0], 0, [0])
        credit = self.step.explain(self.stacked_settings, frozen, state, pool)
        return played[0], devices.member({**credit, "success": pool.rollout.correct}, 0)

    def collect(
        self,
        frozen: Frozen,
        state: State,
        ids: np.ndarray,
        rounds_done: int,
        members: Sequence[int],
        pool: Pool | None = None,
    ) -> tuple[Pool, dict[int, list[Episode]]]:
        """Sample the prompts `ids` `[members, B]`, score them in Python, and add them to any `pool` of earlier rounds.

        Only `members` are scored, and the others get the first one's scores.
        """
        settings, grader, prompts = self.stacked_settings, self.step.grader, self.prompts.encode(ids)
        rows = {m: [self.prompts.rows[i] for i in ids[m]] for m in members}
        done, hindsight, played = np.full(len(ids), rounds_done), None, dict[int, list[Episode]]()
        if grader.dialogue is None:
            with jax.profiler.TraceAnnotation("rlx/sample"):
                completions = jax.block_until_ready(self.step.sample(settings, frozen, state, prompts, done))
        else:
            draw = functools.partial(self.step.sample_turn, settings, frozen, state, done * ids.shape[1])
            places = {m: f"{self.seeds[m]} {np.asarray(state.step)[m]} {rounds_done}" for m in members}
            seeds = {m: [f"{place} {group}" for group in range(ids.shape[1])] for m, place in places.items()}
            with jax.profiler.TraceAnnotation("rlx/sample"):
                prompts, completions, played = play(
                    grader.dialogue, draw, prompts, rows, seeds, settings.decoding.group_size
                )
            if "hindsight" in self.settings[0].recipe.needs:
                by_member = [played.get(m, played[members[0]]) for m in range(len(ids))]
                hindsight = self._hindsight(grader.dialogue, by_member)
        scores = {}
        for m in members:
            mine = devices.member(completions, m)
            with jax.profiler.TraceAnnotation("rlx/reward"):
                scores[m], _ = grader.on_host(rows[m], mine, True, self._progress(state, m), played.get(m))
        stacked = devices.stack_members([scores.get(m, scores[members[0]]) for m in range(len(ids))])
        return self.step.collect(settings, pool, Round(ids, prompts, completions, stacked, hindsight)), played

    def _advance_through_python(
        self, frozen: Frozen, state: State, members: Sequence[int]
    ) -> tuple[State, dict[str, np.ndarray]]:
        """Take one step only, so that a reward that raises leaves the caller a state to save."""
        keep, pool = self.settings[0].recipe.keep, None
        for done, ids in enumerate(self._next_prompt_ids(state, 1).swapaxes(0, 1)):
            pool, _ = self.collect(frozen, state, ids, done, members, pool)
            members = [index for index in members if keep is not None and not np.asarray(pool.kept)[index].all()]
            if not members:
                break
        with jax.profiler.TraceAnnotation("rlx/update"):
            state, metrics = jax.block_until_ready(self.step.learn(self.stacked_settings, frozen, state, pool))
        return state, {name: np.asarray(values)[:, None] for name, values in metrics.items()}

    def _next_prompt_ids(self, state: State, steps: int) -> np.ndarray:
        """Draw the prompts `[members, rounds, B]` for as many rounds as that many steps can take."""
        keep = self.settings[0].recipe.keep
        rounds = steps * (keep.max_rounds if keep else 1)
        starts = zip(self.seeds, np.asarray(state.prompts_drawn).tolist(), strict=True)
        drawn = [self.prompts.draw(seed, start, rounds * self.prompts_per_step) for seed, start in starts]
        return np.reshape(drawn, (len(self.seeds), rounds, -1))

    def _progress(self, state: State, member: int) -> TrainerState:
        step, refitted = devices.member((state.step, state.refitted), member)
        return TrainerState(int(step), self.settings[member].steps, refitted)

    def _hindsight(self, dialogue: Dialogue, by_member: list[list[Episode]]) -> Prompts:
        """Encode the prompts in hindsight, `[members, B, G, P]`. One that overflows the context loses its beginning."""
        room = self.step.updater.network.architecture.context - dialogue.max_tokens
        limit = min(self.prompts.longest + dialogue.hindsight_tokens, room)
        rows = [ids[-limit:] for episodes in by_member for ids in dialogue.hindsight_ids(episodes)]
        shape = (len(by_member), -1, self.settings[0].decoding.group_size, max(limit, 2))
        return Prompts(*(x.reshape(shape) for x in Prompts.pad(rows, limit)))

    @functools.cached_property
    def _prompt_table(self) -> Any:
        """Every prompt's tokens, and the bytes that a Verifier reads, for steps that stay on the device."""
        tokens = self.prompts.encode(np.arange(len(self.prompts)))
        table = (tokens, as_bytes([completion_text(row["prompt"]) for row in self.prompts.rows]))
        return devices.place(devices.stack_members([table] * len(self.seeds)))
