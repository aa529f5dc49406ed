"""Bias and variance of policy-gradient estimators.

A policy writes three binary tokens, so a prompt has eight completions. Its prompts share weights and differ in how many
completions earn a reward of 1. An estimate uses one group from each prompt. Every possible group is enumerated, so each
estimator's mean and variance are exact; a seed draws the policy and the right answers, and bands are 95% intervals over
seeds. A bias of scale is the same as another learning rate, but a bias of direction is not. Variance is divided by
the squared length of the estimator's own mean, so that no estimator gains by being small. The value baseline is the
prompt's true expected reward, which training would have to learn.

Normalising turns the gradient because it weights prompts by their difficulty. It cannot in groups of 2 or 3, where all
groups with mixed binary rewards have the same standard deviation. The group mean is leave-one-out times (G - 1) / G for
groups of G, so their variances coincide.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.stats
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from experiments.harness.drawing import draw_lines
from experiments.harness.trial import Trial
from experiments.harness.values import exact, level, ratio, select
from experiments.harness.verdicts import Identity, Precondition
from rlx.kernels import group_normalize, leave_one_out

CLAIM = (
    "A value baseline and a leave-one-out baseline cut the variance of the whole-return estimator and add no bias. "
    "Subtracting the group's mean only rescales the gradient. Dividing by the group's standard deviation also turns it."
)
SOURCE = "RLOO, arXiv:2402.14740; Dr. GRPO, arXiv:2503.20783"
_UNBIASED = ["whole return", "value baseline", "leave-one-out"]
PRECONDITIONS: dict[str, Precondition] = {}
CRITERIA = {
    "leave_one_out": Identity(
        "variance of leave-one-out over that of the whole return, groups of 8",
        ratio("variance", "leave-one-out", "whole return", group_size=8),
        below=1,
    ),
    "baseline": Identity(
        "variance with the value baseline over that of the whole return, groups of 8",
        ratio("variance", "value baseline", "whole return", group_size=8),
        below=1,
    ),
    "unbiased": Identity(
        "largest relative bias of whole return, value baseline and leave-one-out",
        exact(lambda values: values[values["arm"].isin(_UNBIASED)]["bias"].max()),
        below=1e-4,
    ),
    "group_mean": Identity(
        "largest turn by subtracting the group's mean (degrees)",
        exact(lambda values: select(values, arm="group mean (Dr. GRPO)")["turn"].max()),
        below=0.01,
    ),
    "normalised": Identity(
        "turn by group normalisation (degrees), groups of 8",
        level("turn", arm="group normalised (GRPO)", group_size=8),
        above=1,
    ),
}
SETTINGS = {
    "quick": {"seeds": 2, "group_sizes": [2, 8], "right_answers": [1, 4]},
    "full": {"seeds": 20, "group_sizes": [2, 3, 4, 6, 8, 12], "right_answers": [1, 2, 4, 6, 7]},
}

ESTIMATORS: dict[str, Callable[[Any, Any], Any]] = {
    "whole return": lambda rewards, value: rewards,
    "value baseline": lambda rewards, value: rewards - value,
    "leave-one-out": jax.jit(lambda rewards, value: leave_one_out(rewards)),
    "group mean (Dr. GRPO)": jax.jit(lambda rewards, value: group_normalize(rewards, scale=False)),
    "group normalised (GRPO)": jax.jit(lambda rewards, value: group_normalize(rewards)),
}
TOKENS = np.array(list(itertools.product((0, 1), repeat=3)))  # [8 completions, 3]
PREFIXES = np.array([(0, 1 + first, 3 + 2 * first + second) for first, second, _ in TOKENS])  # Numbered 0 to 6.


@jax.jit
def log_probs(weights: jax.Array, prompts: np.ndarray) -> jax.Array:
    """`[prompts, 8]`. The logit of a 1 after each prefix is linear in the prompt's features."""
    logits = (prompts @ weights.reshape(-1, 7))[:, PREFIXES]
    return jax.nn.log_sigmoid(logits * (2 * TOKENS - 1)).sum(axis=-1)


@functools.cache
def every_group(completions: int, size: int) -> np.ndarray:
    return np.array(list(itertools.combinations_with_replacement(range(completions), size)))


def moments(probs: np.ndarray, scores: np.ndarray, rewards: np.ndarray, size: int) -> dict[str, tuple[Any, Any]]:
    """Each estimator's mean and total variance, for one prompt. `scores` are gradients of log-probabilities."""
    groups = every_group(len(probs), size)
    members = np.eye(len(probs))[groups]
    chance = scipy.stats.multinomial.pmf(members.sum(axis=1), size, probs / probs.sum())
    found = {}
    for name, advantages in ESTIMATORS.items():
        estimates = np.einsum("ng,ngc->nc", advantages(rewards[groups], probs @ rewards), members) @ scores / size
        mean = chance @ estimates
        found[name] = mean, chance @ np.square(estimates - mean).sum(axis=-1)
    return found


def errors(seed: int, group_sizes: list[int], right_answers: list[int]) -> pd.DataFrame:
    """Of every estimator, on one random problem whose objective is the sum of the prompts' expected rewards."""
    rng = np.random.default_rng(seed)
    prompts, weights = rng.normal(size=(len(right_answers), 4)) / 2, jnp.asarray(rng.normal(size=4 * 7))
    rewards = np.array([rng.permutation(8) < right for right in right_answers], float)
    truth = np.asarray(jax.grad(lambda w: (jnp.exp(log_probs(w, prompts)) * rewards).sum())(weights), float)
    probs = np.exp(np.asarray(log_probs(weights, prompts), float))
    scores = np.asarray(jax.jacobian(log_probs)(weights, prompts), float)
    rows = []
    for size in group_sizes:
        by_prompt = [moments(*prompt, size) for prompt in zip(probs, scores, rewards, strict=True)]
        for name in ESTIMATORS:
            mean, variance = (np.sum([prompt[name][moment] for prompt in by_prompt], axis=0) for moment in (0, 1))
            scale = mean @ truth / (truth @ truth)
            sideways = np.linalg.norm(mean - scale * truth) / np.linalg.norm(truth)
            turn, bias = np.degrees(np.arctan2(sideways, scale)), np.hypot(sideways, scale - 1)
            rows.append((seed, name, size, bias, scale, turn, variance / (mean @ mean)))
    return pd.DataFrame(rows, columns=["seed", "arm", "group_size", "bias", "scale", "turn", "variance"])


def measure(trial: Trial, group_sizes: list[int], right_answers: list[int]) -> pd.DataFrame:
    return pd.concat(errors(seed, group_sizes, right_answers) for seed in trial.seeds)


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(11, 3.9)
    panels = dict(zip(("scale", "turn", "variance"), figure.subplots(1, 3), strict=True))
    for column, axes in panels.items():
        draw_lines(axes, values, "group_size", column, column)
        axes.set(xlabel="group size (completions)", xticks=values["group_size"].unique())
        for line in axes.lines:  # Lines that coincide still show.
            line.set(markersize=8, fillstyle="none")
    panels["scale"].set(title="bias of scale", ylabel="mean along the true gradient / its length")
    panels["turn"].set(title="bias of direction", ylabel="angle to the true gradient (degrees)")
    panels["variance"].set(title="variance at equal scale", ylabel="variance / squared length of the mean")
    panels["variance"].set_yscale("log")
    panels["variance"].yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    panels["variance"].yaxis.set_major_formatter("{x:g}")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
