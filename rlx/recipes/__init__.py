"""The algorithms, one paper a file, and the parts from which they and your own are built."""

from rlx.online.recipe import Estimate, Estimator, LossTerm, Recipe, Tokens
from rlx.online.rollout import Rollout
from rlx.recipes.grpo import grpo
from rlx.recipes.parts import Clipped, GroupZScore, KLPenalty

__all__ = [
    "Clipped",
    "Estimate",
    "Estimator",
    "GroupZScore",
    "KLPenalty",
    "LossTerm",
    "Recipe",
    "Rollout",
    "Tokens",
    "grpo",
]
