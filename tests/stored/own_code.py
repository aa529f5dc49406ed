"""A user's own task and recipe, as the stored runs used them. The runs hold this file's hash, so it never changes."""

import jax.numpy as jnp

import rlx
from rlx.kernels import group_normalize
from rlx.recipes import Estimate, Estimator, LossTerm, grpo


def share_of_digits(completions, **_):
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def doubling(largest: int = 60):
    rows = [{"prompt": f"{n}*2=", "number": n} for n in range(largest)]
    return rlx.Task(
        train=[row for row in rows if row["number"] % 7],
        held_out=rows[::7],
        rewards=[share_of_digits],
        demonstrate=lambda row, rng: str(2 * row["number"]),
        defaults={"max_new_tokens": 6},
    )


class AboveRunningMean(Estimator):
    rate: float

    def init(self, sizes):
        return jnp.float32(0)

    def __call__(self, rollout, state, models):
        advantages = group_normalize(rollout.total_reward) + rollout.total_reward - state
        return Estimate(advantages[..., None], state + self.rate * (rollout.total_reward.mean() - state))


class Confidence(LossTerm):
    coefficient: float

    def __call__(self, tokens):
        return self.coefficient * jnp.exp(tokens.logp), {"confidence": jnp.exp(tokens.logp)}


def running_mean(rate: float = 0.5):
    return grpo(kl_coef=0).replace(advantages=AboveRunningMean(rate), penalties=(Confidence(0.1),))
