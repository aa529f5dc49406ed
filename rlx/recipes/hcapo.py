from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import struct
from pydantic import NonNegativeFloat, PositiveFloat

from rlx.config.schema import Idle
from rlx.kernels import group_normalize
from rlx.models.logprobs import logprobs
from rlx.online.parts import Estimate, Models
from rlx.online.recipe import Recipe
from rlx.recipes.declare import Share, extends, idle_at_zero, published
from rlx.recipes.grpo import grpo
from rlx.recipes.parts import WithinGroups
from rlx.rollout.rollout import Rollout, masked_mean

_ONE_TURN, _NO_CREDIT = Idle(lambda run: run["max_turns"] == 1, "unless --max-turns is above 1"), idle_at_zero("omega")


@published("hcapo", task="key-door")
@extends(grpo, without=["ddof", "supervision", "reset_reference_every"], kl_coef=0.01)
def hcapo(
    omega: Annotated[NonNegativeFloat, "The weight of the turns' term. At 0 this is GRPO."] = 1.0,
    gamma: Annotated[Share, "The discount for each turn.", _ONE_TURN, _NO_CREDIT] = 0.95,
    smoothing: Annotated[Share, "The share of a turn's Q that the next one's replaces.", _ONE_TURN, _NO_CREDIT] = 0.5,
    hindsight_clip: Annotated[Share, "How far a turn's hindsight ratio may be from 1.", _ONE_TURN, _NO_CREDIT] = 0.2,
    hindsight_temperature: Annotated[
        PositiveFloat, "A higher one brings rho nearer to 1.", idle_at_zero("hindsight_clip"), _ONE_TURN, _NO_CREDIT
    ] = 5.0,
    **options: Any,
) -> Recipe:
    """HCAPO (arXiv:2603.08754): GRPO, plus credit for the turns that look likely once the outcome is known.

        p_t = exp(mean log pi(turn t | history, outcome) / hindsight_temperature)
        rho_t = clip(p_t / mean of the episode's p, 1 - hindsight_clip, 1 + hindsight_clip)
        Q_t = rho_t gamma^(T - t) R, of which the share `smoothing` is then replaced by Q_t+1
        A_t = z(R) + omega z(Q_t), where the second term is never below 0 in a successful episode

    Here t counts an episode's T turns, and R is its whole reward. Q is z-scored over all the turns of a group, and A
    goes into GRPO's objective. A `hindsight_clip` of 0 fixes rho at 1, and spares the rescoring.
    """
    hindsight = Hindsight(hindsight_clip, hindsight_temperature) if hindsight_clip else None
    credit = TurnCredit(omega, gamma, smoothing, hindsight)
    return grpo(**options).replace(advantages=credit, defaults={"steps": 100})


class Hindsight(struct.PyTreeNode):
    clip: float
    temperature: float

    def ratios(self, rollout: Rollout, in_hindsight: jax.Array) -> jax.Array:
        """Return rho for each turn, `[B, G, T]`, from each token's log-probability in hindsight."""
        tokens = rollout.sum_by_turn(1.0)
        scores = jnp.where(tokens > 0, jnp.exp(rollout.sum_by_turn(in_hindsight) / tokens / self.temperature), jnp.nan)
        return jnp.clip(scores / jnp.nanmean(scores, -1, keepdims=True), 1 - self.clip, 1 + self.clip)


class TurnCredit(WithinGroups):
    omega: float
    gamma: float
    smoothing: float
    hindsight: Hindsight | None

    @property
    def needs(self) -> set[str]:
        return {"turns", "hindsight"} if self.hindsight else {"turns"}

    def __call__(self, rollout: Rollout, state: Any, models: Models) -> Estimate:
        # Arrays by turn have a place for every token, since that bounds the turns.
        taken = rollout.sum_by_turn(1.0) > 0
        turns_left = taken.sum(-1, keepdims=True) - 1 - jnp.arange(taken.shape[-1])
        rho = self.hindsight.ratios(rollout, _in_hindsight(rollout, models)) if self.hindsight else 1.0 * taken
        q = jnp.where(taken, rho * self.gamma**turns_left * rollout.total_reward[..., None], jnp.nan)
        q = jnp.where(turns_left > 0, (1 - self.smoothing) * q + self.smoothing * jnp.roll(q, -1, -1), q)
        by_turn = group_normalize(q.reshape(len(q), -1)).reshape(q.shape)
        by_turn = jnp.where(rollout.correct[..., None], jnp.maximum(by_turn, 0), by_turn)
        advantages = group_normalize(rollout.total_reward)[..., None] + self.omega * by_turn
        metrics = {"hindsight/ratio_spread": masked_mean(jnp.abs(rho - 1), taken)}
        details = {"ratio": rollout.by_token(rho), "value": rollout.by_token(q)}
        return Estimate(rollout.by_token(advantages), metrics=metrics, details=details)


def _in_hindsight(rollout: Rollout, models: Models) -> jax.Array:
    """Score the tokens after their prompts in hindsight. Each episode has its own, so it is a group of one."""
    prompts, *rows = jax.tree.map(
        lambda x: x.reshape(-1, x.shape[-1]), (rollout.hindsight, rollout.tokens, rollout.mask)
    )
    tokens, mask = (x[:, None] for x in rows)
    return logprobs(models.policy, prompts, tokens, mask, 1.0, models.microbatches).reshape(rollout.mask.shape)
