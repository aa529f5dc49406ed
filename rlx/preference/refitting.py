"""Online RL against a reward model that is refitted on labels of the policy's own samples."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from rlx.config.schema import Count, Size
from rlx.data.examples import Example
from rlx.data.rows import prompt_key
from rlx.models.network import Params
from rlx.online.learner import OnlineLearner
from rlx.online.update import State
from rlx.parallel import devices, hosts
from rlx.preference.labellers.labels import Labeller, LabellerOptions, Pair, labelled
from rlx.preference.learned_reward import LearnedReward
from rlx.preference.reward_model import RewardModel
from rlx.runs.folder import REFIT_LABELS, RunFolder
from rlx.supervised.batches import ExampleSet
from rlx.supervised.fitting import FitSettings, Fitter
from rlx.supervised.learner import Frozen
from rlx.training.learner import Report
from rlx.training.optimizer import Optimizer

_FIRST_ROUND = 2**12  # Past any round of a step's own, so that the two draw different samples.


class RefitOptions(LabellerOptions):
    refit_every: Count = 0
    """The steps after which fresh samples are labelled, and the reward model is refitted. 0 for never."""
    refit_pairs: Size = 256
    """The pairs that are sampled each time. Those with an empty or a repeated answer are not labelled."""
    refit_updates: Size = 32
    """The reward model's updates each time, with its own run's learning rate and batch size."""


@dataclasses.dataclass(frozen=True, eq=False)
class Refit:
    """A plan to label `pairs` pairs every `every` steps, and to make `updates` on all the labels so far."""

    every: int
    pairs: int
    updates: int
    reward: LearnedReward
    labeller: Labeller
    fitter: Fitter
    optimizer: Optimizer
    rows_per_update: int

    def labels(self, pairs: Sequence[Pair], step: int, folder: RunFolder) -> list[dict[str, Any]]:
        """Label the pairs, and return all labels up to `step`. Each is saved at once, so none is asked for twice."""
        rows = folder.read_rows(REFIT_LABELS)
        folder.write_rows(REFIT_LABELS, rows)  # Without a line that a kill cut short.
        known = {_key(row, row["chosen"], row["rejected"]) for row in rows if row["refit_step"] == step}
        usable = (x for x in pairs if x.first != x.second and x.first.strip() and x.second.strip())
        wanted = {_key(pair.row, pair.first, pair.second): pair for pair in usable}
        asked = [pair for key, pair in wanted.items() if key not in known]
        for pair, first_wins in zip(asked, self.labeller(asked) if asked else (), strict=True):
            if first_wins is not None:
                row = labelled(pair, first_wins, self.labeller) | {"refit_step": step}
                rows.append(json.loads(json.dumps(row, default=str)))
                folder.append_rows(REFIT_LABELS, rows[-1:])
                folder.flush()
        return [row for row in rows if row["refit_step"] <= step]

    def __call__(self, params: Params, offset: Any, rows: list[dict[str, Any]], seed: int, step: int) -> Any:
        """Refit the weights and the offset. The fresh answers keep their mean score, so no critic is upset."""
        examples = [Example(row, (row["chosen"], row["rejected"]), "", preference=row["preference"]) for row in rows]
        if not (fresh := [example for example in examples if example.row["refit_step"] == step]):
            return (params, offset), {}
        before, every = self.reward.scores(params, fresh), ExampleSet(examples, self.reward.encoder, is_fixed=False)
        settings, weights = FitSettings(RewardModel(), self.optimizer), self.reward.weights._replace(params=params)
        params = self.fitter.fit_alone(settings, weights, every, self.rows_per_update, seed + step, self.updates)
        offset = np.float32(offset + self.reward.scores(params, fresh).mean() - before.mean())
        agreement = np.sign(before[::2] - before[1::2]) * np.sign([example.preference - 0.5 for example in fresh])
        return (params, offset), {"refit/accuracy": (agreement.mean() + 1) / 2, "refit/labels": len(rows)}


@dataclasses.dataclass(kw_only=True)
class RefittingLearner(OnlineLearner):
    refit: Refit
    folders: Sequence[RunFolder] = ()
    by_member: ClassVar[tuple[str, ...]] = (*OnlineLearner.by_member, "folders")

    looks_ahead = False  # The next step may have another reward model.

    def first_state(self, report: Report) -> tuple[Frozen, State]:
        frozen, state = super().first_state(report)
        return frozen, state._replace(refitted=devices.place(devices.stack_members([self._first] * len(self.seeds))))

    def shapes(self) -> tuple[Frozen, State]:
        frozen, state = super().shapes()
        network = self.refit.reward.network
        params = network.shapes | RewardModel().head(network.architecture.width)
        return frozen, state._replace(refitted=(params, np.float32(0)))

    def advance(
        self, frozen: Frozen, state: State, steps: int, members: Sequence[int]
    ) -> tuple[State, dict[str, np.ndarray]]:
        """Take one step, before which the reward model is refitted if that is due."""
        at, refit = np.asarray(state.step).tolist(), self.refit
        more = {name: np.full((len(at), 1), np.nan) for name in ("refit/accuracy", "refit/labels")}
        if due := [n for n in members if at[n] and at[n] % refit.every == 0]:
            pairs = self._fresh_pairs(frozen, state, at)
            models = [devices.member(state.refitted, n) for n in range(len(at))]
            for n in due:
                rows = hosts.on_writer(lambda n=n: refit.labels(pairs[n], at[n], self.folders[n]))  # type: ignore[misc]
                models[n], metrics = refit(models[n][0], models[n][1], rows, self.seeds[n], at[n])
                for name, value in metrics.items():
                    more[name][n] = value
            state = state._replace(refitted=devices.place(devices.stack_members(models)))
        state, metrics = super().advance(frozen, state, 1, members)
        return state, metrics | more

    @property
    def _first(self) -> Any:
        return jax.device_get(self.refit.reward.weights.params), np.float32(self.refit.reward.offset)

    def _fresh_pairs(self, frozen: Frozen, state: State, steps: list[int]) -> list[list[Pair]]:
        """Sample each member's prompts twice, and pair each completion with its like in the other sample."""
        rngs = [np.random.default_rng([seed, step, 2]) for seed, step in zip(self.seeds, steps, strict=True)]
        grader, pairs, rounds = self.step.grader, [list[Pair]() for _ in rngs], _FIRST_ROUND
        while len(pairs[0]) < self.refit.pairs:
            ids = np.stack([rng.integers(len(self.prompts), size=self.prompts_per_step) for rng in rngs])
            inputs = (self.stacked_settings, frozen, state, self.prompts.encode(ids))
            twice = [self.step.sample(*inputs, np.full(len(ids), rounds + n)) for n in range(2)]
            for n, mine in enumerate(pairs):
                firsts, seconds = (grader.texts(devices.member(drawn, n)) for drawn in twice)
                rows = [self.prompts.rows[index] for index in ids[n].repeat(len(firsts) // len(ids[n]))]
                mine += map(Pair, rows, firsts, seconds)
            rounds += 2
        return [mine[: self.refit.pairs] for mine in pairs]


def _key(row: Any, *answers: str) -> tuple[str, ...]:
    return prompt_key(row), *sorted(answers)
