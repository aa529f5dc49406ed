"""Collect rollouts where the host has a part: Python rewards, environments, tools or a curriculum."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rlx.data.prompts import PromptSet
from rlx.models.base import Prompts
from rlx.online.curriculum import Curriculum, PromptHistory, Tally, choose_prompts
from rlx.online.step import Pool, Round, Step
from rlx.online.update import Settings, State
from rlx.parallel import devices, hosts
from rlx.parallel.overlap import Pausing
from rlx.rewards.keywords import TrainerState
from rlx.rollout.dialogue import Dialogue
from rlx.rollout.episodes import play
from rlx.rollout.rollout import Rollout
from rlx.supervised.learner import Frozen
from rlx.tasks.environment import Episode


class Collected(NamedTuple):
    """The rounds that a step has sampled and scored so far."""

    pool: Pool
    rounds: list[Rollout]
    episodes: dict[int, list[Episode]]  # By member.


@dataclasses.dataclass(frozen=True)
class Collector:
    """The sampling half of a step. It pauses whenever the device is sampling, so that other work can go on."""

    step: Step
    seeds: Sequence[int]
    settings: Sequence[Settings]
    stacked_settings: Settings
    prompts: PromptSet
    prompts_per_step: int
    curriculum: Curriculum | None
    columns: dict[str, np.ndarray] | None

    @property
    def prompts_at_most(self) -> int:
        """The prompts that a step samples if it takes all its rounds."""
        keep = self.settings[0].recipe.keep
        return self.prompts_per_step * (keep.max_rounds if keep else 1)

    def rollout(self, frozen: Frozen, state: State, tally: Tally | None, members: Sequence[int]) -> Pausing[Collected]:
        """Sample and score rounds of prompts, until the groups that the recipe keeps fill a batch."""
        keep, collected = self.settings[0].recipe.keep, None
        every = self.next_prompt_ids(state, 1) if tally is None else self._chosen_prompt_ids(state, tally, members)
        for done, ids in enumerate(every.swapaxes(0, 1)):
            collected = yield from self.round(frozen, state, ids, done, members, collected)
            members = [m for m in members if keep is not None and not np.asarray(collected.pool.kept)[m].all()]
            if not members:
                break
        assert collected is not None
        return collected

    def round(
        self,
        frozen: Frozen,
        state: State,
        ids: np.ndarray,
        rounds_done: int,
        members: Sequence[int],
        earlier: Collected | None = None,
    ) -> Pausing[Collected]:
        """Sample the prompts `ids` `[members, B]`, score them in Python, and add them to any `earlier` rounds.

        Only `members` are scored, and the others get the first one's scores.
        """
        settings, grader, prompts = self.stacked_settings, self.step.grader, self.prompts.encode(ids)
        rows = {m: [self.prompts.rows[i] for i in ids[m]] for m in members}
        done, hindsight, played = np.full(len(ids), rounds_done), None, dict[int, list[Episode]]()
        if grader.dialogue is None:
            with jax.profiler.TraceAnnotation("rlx/sample"):
                completions = self.step.sample(settings, frozen, state, prompts, done)
                yield
                jax.block_until_ready(completions)
        else:
            draw = functools.partial(self.step.sample_turn, settings, frozen, state, done * ids.shape[1])
            places = {m: f"{self.seeds[m]} {np.asarray(state.step)[m]} {rounds_done}" for m in members}
            seeds = {m: [f"{place} {group}" for group in range(ids.shape[1])] for m, place in places.items()}
            with jax.profiler.TraceAnnotation("rlx/sample"):
                prompts, completions, played = yield from play(
                    grader.dialogue, draw, prompts, rows, seeds, settings.decoding.group_size
                )
            if "hindsight" in self.settings[0].recipe.needs:
                by_member = [played.get(m, played[members[0]]) for m in range(len(ids))]
                hindsight = self._hindsight(grader.dialogue, by_member)
        scores = {}
        for m in members:
            mine = devices.member(completions._replace(experts=None), m)
            with jax.profiler.TraceAnnotation("rlx/reward"):
                scores[m], _ = grader.on_host(rows[m], mine, True, self.progress(state, m), played.get(m))
        stacked = devices.stack_members([scores.get(m, scores[members[0]]) for m in range(len(ids))])
        columns = self.columns and {name: x[ids] for name, x in self.columns.items()}
        pool, rounds, episodes = earlier or (None, [], {})
        pool, new = self.step.collect(settings, pool, Round(ids, prompts, completions, stacked, hindsight, columns))
        return Collected(pool, [*rounds, new], episodes | {m: episodes.get(m, []) + x for m, x in played.items()})

    def progress(self, state: State, member: int) -> TrainerState:
        step, refitted = devices.member((state.step, state.refitted), member)
        return TrainerState(int(step), self.settings[member].steps, refitted)

    def next_prompt_ids(self, state: State, steps: int) -> np.ndarray:
        """Draw the prompts `[members, rounds, B]` for as many rounds as that many steps can take."""
        starts = zip(self.seeds, np.asarray(state.prompts_drawn).tolist(), strict=True)
        drawn = [self.prompts.draw(seed, start, steps * self.prompts_at_most) for seed, start in starts]
        return np.reshape(drawn, (len(self.seeds), -1, self.prompts_per_step))

    def tallied(self, tally: Tally, steps: Any, collected: Collected) -> Tally:
        """Add a step's rewards to each member's tally. A member may have needed fewer rounds than the others."""
        groups: list[Any] = [(x.prompt_ids, x.total_reward, x.correct) for x in collected.rounds]
        tallies = []
        for m, rounds in enumerate(np.asarray(collected.pool.rounds).tolist()):
            mine = map(np.concatenate, zip(*devices.member(groups[:rounds], m), strict=True))
            tallies.append(devices.member(tally, m).after(steps[m] + 1, *mine))
        return devices.stack_members(tallies)

    def _chosen_prompt_ids(self, state: State, tally: Tally, members: Sequence[int]) -> np.ndarray:
        """Let the curriculum choose the prompts `[members, rounds, B]` of a step. Any others get the first's."""
        rounds = self.prompts_at_most // self.prompts_per_step

        def choose(member: int) -> list[int]:
            assert self.curriculum is not None
            history = PromptHistory(int(state.step[member]), self.prompts.rows, *(x[member].copy() for x in tally))
            return choose_prompts(self.curriculum, history, self.seeds[member], self.prompts_per_step, rounds)

        chosen = dict(zip(members, hosts.on_writer(lambda: list(map(choose, members))), strict=True))
        every = [chosen.get(m, chosen[members[0]]) for m in range(len(self.seeds))]
        return np.array(every, np.int32).reshape(len(self.seeds), rounds, -1)

    def _hindsight(self, dialogue: Dialogue, by_member: list[list[Episode]]) -> Prompts:
        """Encode the prompts in hindsight, `[members, B, G, P]`. One that overflows the context loses its beginning."""
        room = self.step.updater.network.architecture.context - dialogue.max_tokens
        limit = min(self.prompts.longest + dialogue.hindsight_tokens, room)
        rows = [ids[-limit:] for episodes in by_member for ids in dialogue.hindsight_ids(episodes)]
        shape = (len(by_member), -1, self.settings[0].decoding.group_size, max(limit, 2))
        return Prompts(*(x.reshape(shape) for x in Prompts.pad(rows, limit)))
