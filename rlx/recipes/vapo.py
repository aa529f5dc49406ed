from typing import Annotated

import jax
from pydantic import NonNegativeFloat

from rlx.config.schema import Count, Follows, Idle
from rlx.kernels import token_ratio, token_weights
from rlx.online.parts import LossTerm, Metrics, Tokens
from rlx.online.recipe import Critic, Recipe
from rlx.recipes.declare import SEVERAL_UPDATES, ClipHigh, ClipLow, CriticLrScale, Lambda, TokenLevelLoss, published
from rlx.recipes.parts import GAE, Clipped
from rlx.rollout.rollout import Rollout


@published("vapo")
def vapo(
    value_pretrain_steps: Annotated[Count, "The first steps, in which only the critic is trained."] = 50,
    decoupled_gae: Annotated[bool, "Fit the critic to whole returns, whatever the policy's lambda."] = True,
    lam_alpha: Annotated[NonNegativeFloat, "How lambda grows with length. 0 fixes it.", Follows("task options")] = 0.05,
    lam: Annotated[Lambda, Idle(lambda run: run["lam_alpha"], "unless --lam-alpha is 0")] = 0.95,
    clip_low: ClipLow = 0.2,
    clip_high: ClipHigh = 0.28,
    token_level_loss: TokenLevelLoss = True,
    positive_coef: Annotated[NonNegativeFloat, "The weight of a loss that imitates the right answers."] = 0.1,
    critic_lr_scale: CriticLrScale = 2.0,
) -> Recipe:
    """VAPO (arXiv:2504.05118): PPO with a critic that can be trusted over long completions.

        lambda_i = max(0, 1 - 1 / (lam_alpha length_i)), or lam where lam_alpha is 0;   A = z(GAE(r, V))
        J = mean_t min(rho_t A_t, clip(rho_t, 1 - clip_low, 1 + clip_high) A_t)
            + positive_coef mean log pi(the right answers' tokens)

    The critic is first fitted under a frozen policy, and always to whole returns (decoupled GAE). The clip and the
    mean over tokens are DAPO's. The paper's group sampling is any `--group-size` above 1.
    """
    estimator = GAE(alpha=lam_alpha) if lam_alpha else GAE(lam=lam)
    return Recipe(
        critic=Critic(critic_lr_scale, pretrain_steps=value_pretrain_steps),
        advantages=estimator.replace(critic_lam=1.0) if decoupled_gae else estimator,
        surrogate=Clipped(token_ratio, clip_low, clip_high),
        weighting="token" if token_level_loss else "sequence",
        penalties=(PositiveExamples(positive_coef),) if positive_coef else (),
        defaults=SEVERAL_UPDATES,
    )


class PositiveExamples(LossTerm):
    """The mean negative log-likelihood of the right answers' tokens, which is 0 where there are none."""

    coefficient: float

    def weights(self, minibatch: Rollout, recipe_weights: jax.Array) -> jax.Array:
        return token_weights(minibatch.mask & minibatch.correct[..., None], "token")

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, Metrics]:
        return -self.coefficient * tokens.logp, {}
