"""The algorithms, one paper a file, and the parts from which they and your own are built.

In shapes, B counts a batch's prompts, G the completions of each, T their tokens, P a prompt's tokens and K the rewards.
"""

from rlx.config.schema import Idle
from rlx.models.base import Prompts, Sequences
from rlx.models.logprobs import hidden_states, logprobs
from rlx.online.advice import RecentSteps, ResolvedRun
from rlx.online.curriculum import PromptHistory
from rlx.online.parts import Estimate, Estimator, Keep, LossTerm, Metrics, Models, Part, Shaped, Shaping, Sizes, Tokens
from rlx.online.recipe import Critic, Recipe
from rlx.recipes.declare import PUBLISHED, extends
from rlx.recipes.parts import GAE, Clipped, EntropyBonus, GroupZScore, KLPenalty, KLReward, ScoreFunction, WithinGroups
from rlx.rollout.rollout import Rollout

# The catalog, with a line for each method, in the order of `rlx list`.
# isort: off
from rlx.recipes.reinforce import reinforce as reinforce
from rlx.recipes.rloo import rloo as rloo
from rlx.recipes.reinforce_plus_plus import reinforce_plus_plus as reinforce_plus_plus
from rlx.recipes.ppo import ppo as ppo
from rlx.recipes.grpo import grpo as grpo
from rlx.recipes.dr_grpo import dr_grpo as dr_grpo
from rlx.recipes.dapo import dapo as dapo
from rlx.recipes.gspo import gspo as gspo
from rlx.recipes.vapo import vapo as vapo
from rlx.recipes.gdpo import gdpo as gdpo
from rlx.recipes.cispo import cispo as cispo
from rlx.recipes.sapo import sapo as sapo
from rlx.recipes.clip_cov import clip_cov as clip_cov
from rlx.recipes.kl_cov import kl_cov as kl_cov
from rlx.recipes.maxrl import maxrl as maxrl
from rlx.recipes.dppo import dppo as dppo
from rlx.recipes.score_centering import score_centering as score_centering
from rlx.recipes.ppo_hsc import ppo_hsc as ppo_hsc
from rlx.recipes.hcapo import hcapo as hcapo
from rlx.recipes.distill import distill as distill

__all__ = [
    "GAE",
    "Clipped",
    "Critic",
    "EntropyBonus",
    "Estimate",
    "Estimator",
    "GroupZScore",
    "Idle",
    "KLPenalty",
    "KLReward",
    "Keep",
    "LossTerm",
    "Metrics",
    "Models",
    "Part",
    "PromptHistory",
    "Prompts",
    "RecentSteps",
    "Recipe",
    "ResolvedRun",
    "Rollout",
    "ScoreFunction",
    "Sequences",
    "Shaped",
    "Shaping",
    "Sizes",
    "Tokens",
    "WithinGroups",
    "extends",
    "hidden_states",
    "logprobs",
]
__all__ += [recipe.__name__ for recipe in PUBLISHED.values()]
