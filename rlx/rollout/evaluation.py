"""Sample and grade completions of held-out prompts."""

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlx.data.prompts import PromptSet
from rlx.data.rows import Row, prompt_key
from rlx.generation.decoding import Decoding
from rlx.generation.engine import generate
from rlx.generation.sampler import prompts_per_batch
from rlx.models.base import Prompts
from rlx.models.network import Network, Params
from rlx.models.source import ModelSource
from rlx.parallel import devices
from rlx.parallel.overlap import Underway
from rlx.rewards.composition import Composition
from rlx.rewards.keywords import TrainerState
from rlx.rollout.episodes import play, sample_turn
from rlx.rollout.grading import Grader
from rlx.rollout.results import Graded, Results
from rlx.runs.record import Evaluation
from rlx.tasks.environment import Episode
from rlx.training.learner import Report

_EVALUATION_STREAM = 2**31 - 1  # Training folds its step number into the same seed.


class Evaluator:
    """The evaluation of one set of prompts, with `samples` completions and a greedy one each, from fixed keys."""

    def __init__(
        self,
        network: Network,
        grader: Grader,
        prompts: PromptSet,
        samples: int,
        new_tokens: int,
        best_of: int | None = None,
        lists_all: bool = False,
    ) -> None:
        self._network, self._grader, self._prompts = network, grader, prompts
        self._samples, self._new_tokens = samples, new_tokens
        has_turns, has_tools = grader.dialogue is not None, bool(grader.dialogue and grader.dialogue.has_tools)
        self._results = Results(grader.rewards, grader.diversity, samples, has_turns, best_of, has_tools, lists_all)
        self.names = self._results.names
        cache_bytes = network.architecture.cache_bytes(prompts.longest, new_tokens, samples + 1)
        # In a sweep, one device may have all of a member's rows.
        self._batch_size = prompts_per_batch(len(prompts), samples + 1, cache_bytes, device_count=1)
        self.cache_bytes = self._batch_size * cache_bytes
        self._draw = devices.compile_step(self._draw_batch, donate=5)

    def __call__(
        self,
        params: Params,
        decoding: Decoding,
        seeds: Sequence[int],
        members: Mapping[int, TrainerState],
        report: Report,
        base: Params | None = None,
        compositions: Sequence[Composition] = (),
    ) -> list[Evaluation]:
        """Return the results of `members`. `params`, `decoding` and any `compositions` have one for each seed."""
        count = len(self._prompts)
        graded: dict[int, list[Graded]] = {index: [] for index in members}
        for first in range(0, count, self._batch_size):
            report("evaluation", first, count, {})
            rows = self._prompts.rows[first : first + self._batch_size]
            # The last batch repeats its last prompt to keep the shape. The repeats are never graded.
            ids = np.minimum(first + np.arange(self._batch_size), count - 1)
            batch = self._prompts.encode(np.tile(ids, (len(seeds), 1)))
            draw = functools.partial(self._draw, params, base, decoding, np.array(seeds), np.full(len(seeds), first))
            drawn, played = self._sample(draw, batch, rows, members)
            for index, results in graded.items():
                mine = jax.tree.map(operator.itemgetter(slice(len(rows))), devices.member(drawn, index))
                scores, texts = self._grader.on_host(rows, mine, state=members[index], episodes=played.get(index))
                turns = None if mine.turns is None else mine.turns.max(-1)
                table = np.array(texts, object).reshape(len(rows), -1)
                about = (mine.mask.sum(-1), mine.truncated, turns, mine.has_cut_turn, mine.tool_calls)
                results.append(Graded(scores.rewards, table, *about, _chats(played.get(index), table.shape)))
        whole = {n: jax.tree.map(lambda *parts: np.concatenate(parts), *batches) for n, batches in graded.items()}
        return [
            self._results(self._prompts.rows, x, compositions[n] if compositions else None) for n, x in whole.items()
        ]

    def _sample(self, draw: Callable[..., Any], batch: Prompts, rows: Sequence[Row], members: Collection[int]) -> Any:
        if (dialogue := self._grader.dialogue) is None:
            return draw(None, batch), {}
        # An environment draws the same problem for a held-out row in every run.
        seeds = [f"held-out {prompt_key(row)}" for row in rows]
        by_member = (dict.fromkeys(members, rows), dict.fromkeys(members, seeds))
        return Underway(play(dialogue, draw, batch, *by_member, self._samples + 1)).result()[1:]

    def _draw_batch(
        self, params: Params, base: Params | None, decoding: Decoding, seed: Any, first: Any, context: Any, given: Any
    ) -> Any:
        model, stopping, group = self._network.over(base).bind(params), self._grader.stopping, self._samples + 1
        key = jax.random.fold_in(jax.random.PRNGKey(seed), _EVALUATION_STREAM)
        temperatures = jnp.append(jnp.full(self._samples, decoding.temperature), 0.0)
        decoding = Decoding(temperatures, decoding.top_p, group, self._new_tokens)
        if self._grader.dialogue is None:
            return generate(model, given, key, decoding, stopping, first)._replace(experts=None)
        return sample_turn(self._grader.dialogue, model, context, given, key, decoding, first)


def _chats(episodes: Sequence[Episode] | None, shape: tuple[int, ...]) -> np.ndarray | None:
    return None if episodes is None else np.fromiter((x.messages for x in episodes), object).reshape(shape)


class NamedEvaluators:
    """The evaluation of several sets, with results such as `NAME/pass@1`. The first's also come without its name."""

    def __init__(self, evaluators: Mapping[str, Evaluator]) -> None:
        self._evaluators = evaluators
        self.cache_bytes = max(evaluator.cache_bytes for evaluator in evaluators.values())
        plain = next(iter(evaluators.values())).names
        self.names = [*plain, *(f"{set_name}/{name}" for set_name in evaluators for name in plain)]

    def __call__(self, *arguments: Any) -> list[Evaluation]:
        by_set = [evaluator(*arguments) for evaluator in self._evaluators.values()]
        return [self._joined(dict(zip(self._evaluators, each, strict=True))) for each in zip(*by_set, strict=True)]

    @staticmethod
    def _joined(sets: Mapping[str, Evaluation]) -> Evaluation:
        results = {f"{set_name}/{name}": x for set_name, one in sets.items() for name, x in one.results.items()}
        samples = [{"set": set_name, **sample} for set_name, one in sets.items() for sample in one.samples]
        return Evaluation(next(iter(sets.values())).results | results, samples)


def default_samples(model: ModelSource) -> int:
    """Count the completions that are sampled for each held-out prompt, where nothing says otherwise."""
    return 8 if model.is_built_in else 2


def build_evaluator(
    network: Network, grader: Grader, sets: Mapping[str, PromptSet], *sizes: Any
) -> Evaluator | NamedEvaluators:
    each = {name: Evaluator(network, grader, prompts, *sizes) for name, prompts in sets.items()}
    return NamedEvaluators(each) if len(each) > 1 else next(iter(each.values()))
