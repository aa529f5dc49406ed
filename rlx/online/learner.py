"""The Learner for online RL on a language model: sample, score, estimate, update."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlx.models.network import Params
from rlx.models.transformer import Prompts
from rlx.online.evaluation import Evaluator
from rlx.online.grading import Grader
from rlx.online.recipe import Metrics
from rlx.online.rollout import Rollout, rollout_metrics, weighted_total
from rlx.online.sampler import Completions, sample
from rlx.online.update import Settings, State, Updater
from rlx.rewards.built_in import text_of
from rlx.rewards.verifier import as_bytes
from rlx.run import devices
from rlx.run.learner import Evaluation, Report
from rlx.supervised.warm_start import WarmStart
from rlx.tasks.prompts import PromptSet

_MOST_STEPS_IN_A_CALL = 32

Frozen = dict[str, Params]


@dataclasses.dataclass
class OnlineLearner:
    """Has a member for each of `seeds`, with the `settings` at the same index."""

    seeds: Sequence[int]
    settings: Sequence[Settings]
    updater: Updater
    grader: Grader
    evaluator: Evaluator
    prompts: PromptSet
    prompts_per_step: int
    first_params: Callable[[int], Params]  # From a seed.
    warm_start: WarmStart | None
    score: str = "pass@1"

    def __post_init__(self) -> None:
        self._settings = devices.place(devices.stack_members(self.settings))
        self._sample_alone = devices.compile_step(self._sample)
        self._learn_alone = devices.compile_step(self._learn, donate=2)
        self._whole_steps = devices.compile_step(self._steps, donate=2)

    def init(self, report: Report) -> tuple[Frozen, State]:
        keys = np.stack([jax.random.PRNGKey(seed) for seed in self.seeds])
        params = devices.place(devices.stack_members([self.first_params(seed) for seed in self.seeds]))
        if self.warm_start:
            params = self.warm_start.run(params, self.seeds, report)
        return devices.compile_step(self._start, donate=1)(self._settings, params, keys)

    def shapes(self) -> tuple[Frozen, State]:
        return jax.eval_shape(self._start, self.settings[0], self.updater.network.shapes, jax.random.PRNGKey(0))

    def advance(self, frozen: Frozen, state: State, steps: int) -> tuple[State, dict[str, np.ndarray]]:
        if not self.grader.compiles:
            return self._advance_through_python(frozen, state)
        steps = min(steps, _MOST_STEPS_IN_A_CALL)
        ids = self._next_prompt_ids(state, _MOST_STEPS_IN_A_CALL)
        counts = np.full(len(self.seeds), steps)
        state, metrics = self._whole_steps(self._settings, frozen, state, self._prompt_table, ids, counts)
        return state, {name: np.asarray(values)[:, :steps] for name, values in metrics.items()}

    def evaluate(self, state: State, report: Report) -> list[Evaluation]:
        return self.evaluator(state.params, self._settings.decoding, self.seeds, report)

    def advice(self, recent: list[dict[str, Any]]) -> list[str]:
        if any(row["frac_reward_zero_std"] < 1 for row in recent):
            return []
        return [
            "every group is tied (its completions all got the same reward), so the rewards teach nothing. Try a "
            "larger --group-size, another --temperature, a reward that gives partial credit, or --warm-start-steps"
        ]

    def _advance_through_python(self, frozen: Frozen, state: State) -> tuple[State, dict[str, np.ndarray]]:
        """One step only, so that a reward that raises leaves the caller a state to save."""
        ids = self._next_prompt_ids(state, 1)[:, 0]
        prompts = self.prompts.encode(ids)
        completions = self._sample_alone(self._settings, state, prompts)
        rewards = [
            self.grader.on_host([self.prompts.rows[i] for i in member_ids], devices.member(completions, index))[0]
            for index, member_ids in enumerate(ids)
        ]
        state, metrics = self._learn_alone(self._settings, frozen, state, ids, prompts, completions, np.stack(rewards))
        jax.block_until_ready(state)
        return state, {name: np.asarray(values)[:, None] for name, values in metrics.items()}

    def _next_prompt_ids(self, state: State, steps: int) -> np.ndarray:
        """`[members, steps, B]`."""
        starts = zip(self.seeds, np.asarray(state.prompts_drawn).tolist(), strict=True)
        drawn = [self.prompts.draw(seed, start, steps * self.prompts_per_step) for seed, start in starts]
        return np.reshape(drawn, (len(self.seeds), steps, -1))

    @functools.cached_property
    def _prompt_table(self) -> Any:
        """Every prompt's tokens, and the bytes that a Verifier reads, for steps that stay on the device."""
        tokens = self.prompts.encode(np.arange(len(self.prompts)))
        table = (tokens, as_bytes([text_of(row["prompt"]) for row in self.prompts.rows]))
        return devices.place(devices.stack_members([table] * len(self.seeds)))

    # The methods below are compiled, and see one member.

    def _start(self, settings: Settings, params: Params, key: jax.Array) -> tuple[Frozen, State]:
        frozen = {"reference": jax.tree.map(jnp.copy, params)} if settings.recipe.needs_reference else {}
        estimator = jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), settings.recipe.advantages.init())
        return frozen, State(params, settings.optimizer.init(params), estimator, key, jnp.int32(0), jnp.int32(0))

    def _sample(self, settings: Settings, state: State, prompts: Prompts) -> Completions:
        model = self.updater.network.bind(state.params)
        return sample(model, prompts, _step_keys(state)[0], settings.decoding, self.grader.stopping)

    def _learn(
        self,
        settings: Settings,
        frozen: Frozen,
        state: State,
        ids: jax.Array,
        prompts: Prompts,
        completions: Completions,
        rewards: jax.Array,
    ) -> tuple[State, Metrics]:
        rollout = Rollout(
            prompt_ids=ids,
            prompts=prompts,
            **completions._asdict(),
            correct=rewards[..., self.grader.rewards.correct_index] >= 1,
            rewards=rewards,
            total_reward=weighted_total(rewards, settings.reward_weights),
        )
        state, metrics = self.updater(settings, frozen.get("reference"), state, rollout, _step_keys(state)[1])
        state = state._replace(step=state.step + 1, prompts_drawn=state.prompts_drawn + len(ids))
        return state, {**rollout_metrics(rollout, self.grader.rewards.names), **metrics}

    def _steps(
        self, settings: Settings, frozen: Frozen, state: State, table: Any, ids: jax.Array, count: jax.Array
    ) -> tuple[State, Metrics]:
        @jax.jit  # Traced once, for the shapes of its metrics and for the loop.
        def one_step(state: State, ids: jax.Array) -> tuple[State, Metrics]:
            prompts, prompt_bytes = jax.tree.map(lambda x: x[ids], table)
            completions = self._sample(settings, state, prompts)
            rewards = self.grader.compiled(prompt_bytes, completions)
            return self._learn(settings, frozen, state, ids, prompts, completions, rewards)

        def step_and_record(index: jax.Array, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
            state, metrics = one_step(carry[0], ids[index])
            return state, jax.tree.map(lambda past, new: past.at[index].set(new), carry[1], metrics)

        record = jax.tree.map(lambda _: jnp.zeros(len(ids)), jax.eval_shape(one_step, state, ids[0])[1])
        # The count is traced, so one program serves any number of steps and gives the same bits.
        return jax.lax.fori_loop(0, devices.largest_of_members(count), step_and_record, (state, record))


def _step_keys(state: State) -> jax.Array:
    """This step's keys: one to sample with, and one to shuffle minibatches."""
    return jax.random.split(jax.random.fold_in(state.key, state.step))
