"""Sum graded completions up as held-out results: pass@k, diversity and mean rewards, with standard errors."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rlx import kernels
from rlx.data.held_out import row_keys
from rlx.data.rows import Row
from rlx.rewards.components import Rewards
from rlx.rewards.composition import Composition
from rlx.rewards.signatures import Signature
from rlx.rollout.rollout import cut_off, tool_metrics
from rlx.runs.record import Evaluation
from rlx.statistics import standard_error

_SAMPLES_SHOWN = 8


@dataclasses.dataclass(frozen=True)
class Diversity:
    """How varied a policy's right answers are. No model is the judge, so no bonus can have been fitted to it."""

    signature: Signature
    count_answers: Callable[[Row], int] | None = None

    @property
    def names(self) -> list[str]:
        kinds = ["distinct", *(["coverage"] if self.count_answers else []), "distance"]
        return [f"diversity/{kind}" for kind in kinds]

    def measure(self, row: Row, right_answers: Sequence[str]) -> list[float]:
        """Measure one prompt's answers, in the order of `names`. The distance is NaN where there is no pair."""
        signatures = [self.signature(row, text) for text in right_answers]
        distinct = len(set(signatures))
        coverage = [distinct / (self.count_answers(row) or np.nan)] if self.count_answers else []
        return [distinct, *coverage, _mean_distance(signatures)]


def _mean_distance(signatures: Sequence[Sequence[Hashable]]) -> float:
    """Average over pairs the edits that turn one into the other, as a share of the longer."""
    from rapidfuzz import distance, process

    if (count := len(signatures)) < 2:
        return np.nan
    apart = process.cdist(signatures, signatures, scorer=distance.Levenshtein.normalized_distance)
    return float(apart.sum(dtype=float)) / (count * (count - 1))


class Graded(NamedTuple):
    """Graded completions, `[prompts, samples + 1, ...]`, with the greedy completion last."""

    rewards: np.ndarray
    texts: np.ndarray
    lengths: np.ndarray
    truncated: np.ndarray
    turns: np.ndarray | None
    has_cut_turn: np.ndarray | None = None
    tool_calls: np.ndarray | None = None
    messages: np.ndarray | None = None  # Each episode's list of them.


@dataclasses.dataclass(frozen=True)
class Results:
    rewards: Rewards
    diversity: Diversity
    samples: int
    has_turns: bool
    best_of: int | None = None
    has_tools: bool = False
    lists_all: bool = False  # Whether the samples are every completion, with its `row`, in place of a few.

    @property
    def ks(self) -> list[int]:
        """The points of the pass@k curve after the first: the powers of two, and all the samples."""
        return _doublings(self.samples)

    @property
    def names(self) -> list[str]:
        """The results by which runs can be compared."""
        names = self.rewards.names
        reward_names = [f"rewards/{name}/{kind}" for name in names for kind in ("mean", "pass_rate")[: len(names)]]
        length_names = ["completions/mean_length", "completions/clipped_ratio"]
        length_names += ["episodes/mean_turns"] if self.has_turns else []
        length_names += ["tools/call_frequency", "tools/failure_frequency"] if self.has_tools else []
        passes = [f"pass@{k}" for k in (1, *self.ks)]
        return [*passes, "greedy_accuracy", *self.diversity.names, *reward_names, *length_names]

    def __call__(self, rows: Sequence[Row], graded: Graded, composition: Composition | None = None) -> Evaluation:
        """Average over distinct prompts, leaving out what was not scored. `composition` adds the total `reward`."""
        rewards, texts, names = graded.rewards, graded.texts, self.rewards.names
        keys = row_keys(rows, self.has_turns and not self.has_tools)
        prompts = np.unique(np.array(keys, np.uint64), return_inverse=True)[1]
        count = prompts.max() + 1
        results: dict[str, Any] = {"n": count, "examples": len(rows)} if len(rows) > count else {"n": count}

        def add(name: str, by_row: Any, has_error: bool = True) -> None:
            by_prompt = _prompt_means(by_row, prompts)
            results[name] = by_prompt.mean() if len(by_prompt) else np.nan
            if has_error:  # Over prompts, since one prompt's samples and copies are not independent.
                results[f"{name}_stderr"] = standard_error(by_prompt)

        passed = np.where(np.isnan(rewards), np.nan, self.rewards.passes(rewards))
        correct = passed[..., self.rewards.correct_index]
        is_right, scored = correct[:, :-1] == 1, (~np.isnan(correct[:, :-1])).sum(1)
        add("pass@1", correct[:, :-1])
        for k in self.ks:
            # With fewer than k scored samples, it is whether any of those is right.
            chances = kernels.pass_at_k(np.maximum(scored, k), is_right.sum(1), k)
            add(f"pass@{k}", np.where(scored > 0, chances, np.nan), has_error=False)
        add("greedy_accuracy", correct[:, -1], has_error=False)
        varieties = [self.diversity.measure(row, texts[n, :-1][is_right[n]]) for n, row in enumerate(rows)]
        for name, by_row in zip(self.diversity.names, np.transpose(varieties), strict=True):
            add(name, np.where(scored > 0, by_row, np.nan))
        total = None if composition is None else np.asarray(_total(composition, rewards))
        if total is not None:
            add("reward", total[:, :-1])
        for index, name in enumerate(names):
            add(f"rewards/{name}/mean", rewards[:, :-1, index])
            if len(names) > 1:  # Otherwise it is pass@1.
                add(f"rewards/{name}/pass_rate", passed[:, :-1, index])
            add(f"rewards/{name}/unscored", np.isnan(rewards[:, :-1, index]), has_error=False)
        for n in _doublings(self.best_of or 1):
            by_row = best_of(n, rewards[:, :-1, self.rewards.correct_index], rewards[:, :-1])
            for name, scores in zip(names, by_row.T, strict=True):
                add(f"best_of_{n}/{name}", scores)
        add("completions/mean_length", graded.lengths[:, :-1], has_error=False)
        for name, is_cut in cut_off(graded.truncated, graded.has_cut_turn).items():
            add(name, is_cut[:, :-1], has_error=False)
        if graded.turns is not None:
            add("episodes/mean_turns", graded.turns[:, :-1])
        results |= {} if graded.tool_calls is None else tool_metrics(graded.tool_calls[:, :-1])
        samples = self._samples(rows, graded, correct, total)
        return Evaluation({name: np.asarray(value).item() for name, value in results.items()}, samples)

    def _samples(
        self, rows: Sequence[Row], graded: Graded, correct: np.ndarray, total: np.ndarray | None
    ) -> list[dict[str, Any]]:
        def sample(at: tuple[int, ...]) -> dict[str, Any]:
            return {
                "prompt": rows[at[0]]["prompt"],
                "completion": graded.texts[at],
                "correct": None if np.isnan(correct[at]) else bool(correct[at]),
                **({} if total is None else {"reward": total[at].item()}),
                "rewards": dict(zip(self.rewards.names, graded.rewards[at].tolist(), strict=True)),
                **({} if graded.messages is None else {"messages": graded.messages[at]}),
            }

        def line(at: tuple[int, ...]) -> dict[str, Any]:
            found = {"group": at[0], "greedy": at[1] == self.samples, **sample(at)}
            found |= {f"rewards/{name}": score for name, score in found.pop("rewards").items()}
            return found | {
                "truncated": bool(graded.truncated[at]),
                "length": int(graded.lengths[at]),
                "row": rows[at[0]],
            }

        if self.lists_all:
            return list(map(line, np.ndindex(correct.shape)))
        return [sample((index, 0)) for index in shown_indices(len(rows))]


def shown_indices(count: int) -> np.ndarray:
    """Choose the few held-out items that samples.jsonl shows, evenly spaced."""
    return np.unique(np.linspace(0, count - 1, min(count, _SAMPLES_SHOWN)).astype(int))


def optimised_result(rewards: Rewards, composition: Composition) -> str:
    """Name the held-out result that is the mean of the reward being optimised, in its most specific form."""
    paid = np.flatnonzero(composition.weights)
    if len(paid) != 1 or composition.weights[paid[0]] < 0 or composition.gates or composition.conditions:
        return "reward"
    return own_result(rewards, paid[0])


def own_result(rewards: Rewards, index: int) -> str:
    """Name the mean of one reward. For a pass-or-fail reward that says what is correct, that is pass@1."""
    is_pass_rate = index == rewards.correct_index and getattr(rewards.functions[index], "is_pass_or_fail", False)
    return "pass@1" if is_pass_rate else f"rewards/{rewards.names[index]}/mean"


@jax.jit
def _total(composition: Composition, rewards: Any) -> jax.Array:
    return composition(rewards).total


def best_of(n: int, chooser: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the expected `scores` `[P, N, K]` of the best of n by `chooser` `[P, N]`, over every n of the N."""
    count = chooser.shape[1]
    chances = np.array([math.comb(rank, n - 1) / math.comb(count, n) for rank in range(count)])
    # Samples are drawn alike, so a stable sort breaks ties at random.
    order = np.argsort(np.nan_to_num(chooser, nan=-np.inf), axis=1, kind="stable")
    ranked = np.take_along_axis(scores, order[..., None], axis=1)[:, n - 1 :]
    return np.ma.filled(np.ma.average(np.ma.masked_invalid(ranked), axis=1, weights=chances[n - 1 :]), np.nan)


def _doublings(limit: int) -> list[int]:
    return sorted({*(2**power for power in range(limit.bit_length())), limit} - {1})


def _prompt_means(by_row: Any, prompts: np.ndarray) -> np.ndarray:
    """Average `[rows, ...]` over each prompt's rows and samples. A prompt with only NaN is left out."""
    values = np.asarray(by_row, float).reshape(len(prompts), -1)
    sums, counts = (np.bincount(prompts, x.sum(1)) for x in (np.nan_to_num(values), ~np.isnan(values)))
    return sums[counts > 0] / counts[counts > 0]
