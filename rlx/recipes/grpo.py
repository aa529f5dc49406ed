from typing import Annotated

from pydantic import Field, NonNegativeFloat

from rlx.kernels import token_ratio
from rlx.online.recipe import Recipe
from rlx.recipes.parts import Clipped, GroupZScore, KLPenalty


def grpo(
    kl_coef: NonNegativeFloat = 0.04,
    clip_low: NonNegativeFloat = 0.2,
    clip_high: NonNegativeFloat = 0.2,
    ddof: Annotated[int, Field(ge=0, le=1)] = 0,
) -> Recipe:
    """GRPO (arXiv:2402.03300): PPO whose baseline is the other answers to the same prompt.

        A_i = (r_i - mean r) / std r
        J = mean_i mean_t [min(rho A_i, clip(rho, 1 - clip_low, 1 + clip_high) A_i) - kl_coef k3]

    The paper states neither the clip range nor which standard deviation: ddof 1 matches TRL and verl.
    The clip acts only with several updates per rollout, since the first has every ratio at 1.
    """
    return Recipe(
        advantages=GroupZScore(ddof),
        surrogate=Clipped(token_ratio, clip_low, clip_high),
        weighting="sequence",
        penalties=(KLPenalty(kl_coef),) if kl_coef else (),
    )
