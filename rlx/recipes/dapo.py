import math
from collections.abc import Iterator
from typing import Annotated, Any

import jax
from pydantic import Field

from rlx.config.schema import Follows, Idle, Values
from rlx.kernels import overlong_penalty, token_ratio
from rlx.online.advice import ResolvedRun
from rlx.online.parts import Keep, Shaped, Shaping
from rlx.online.recipe import Recipe
from rlx.recipes.declare import SEVERAL_UPDATES, ClipHigh, ClipLow, Ddof, Share, TokenLevelLoss, published
from rlx.recipes.parts import Clipped, GroupZScore
from rlx.rollout.rollout import Rollout, masked_mean

_ONE_ROUND = Idle(lambda run: run["dynamic_sampling"] is False, "without --dynamic-sampling")


@published("dapo")
def dapo(
    clip_low: ClipLow = 0.2,
    clip_high: ClipHigh = 0.28,
    dynamic_sampling: Annotated[bool, "Sample new prompts in place of groups that are all right or all wrong."] = True,
    max_rounds: Annotated[int, Field(ge=1, le=100), "The most batches of prompts that a step samples.", _ONE_ROUND] = 4,
    token_level_loss: TokenLevelLoss = True,
    soft_overlong: Annotated[Share, "The last share of the length limit, which is penalised.", Follows("task")] = 0.2,
    overlong_filtering: Annotated[bool, "Leave the completions that were cut off out of the loss."] = True,
    ddof: Ddof = 0,
) -> Recipe:
    """DAPO (arXiv:2503.14476): GRPO with no KL term, and five changes for long reasoning.

        A_i = z(r + overlong penalty)_i, in the groups that have both a right and a wrong answer
        J = mean over all tokens of min(rho_it A_i, clip(rho_it, 1 - clip_low, 1 + clip_high) A_i)

    A higher upper clip lets unlikely tokens grow. Groups that are all right or all wrong are replaced by new ones.
    Every token of a minibatch weighs the same. The reward falls by up to 1 over the last `soft_overlong` of the
    length limit. Completions that were cut off carry no loss.
    """
    soft_penalty = (SoftOverlong(soft_overlong),) if soft_overlong else ()
    return Recipe(
        keep=MixedGroups(max_rounds) if dynamic_sampling else None,
        shaping=(*soft_penalty, MaskTruncated()) if overlong_filtering else soft_penalty,
        advantages=GroupZScore(ddof),
        surrogate=Clipped(token_ratio, clip_low, clip_high),
        weighting="token" if token_level_loss else "sequence",
        defaults=SEVERAL_UPDATES,
    )


class MixedGroups(Keep):
    """The filter for groups with a right and a wrong answer. A length penalty alone makes no group worth keeping."""

    def __call__(self, rollout: Rollout) -> jax.Array:
        return rollout.correct.any(-1) & ~rollout.correct.all(-1)


class SoftOverlong(Shaping):
    share: float

    def length_limit(self, task_defaults: Values) -> float:
        # By setting `soft_overlong` to 0, a task says that its right answers may fill its own limit.
        if not self.share or task_defaults.get("soft_overlong") != 0:
            return 0
        longest = task_defaults.get("max_new_tokens", 0)
        return math.ceil(round(longest / (1 - self.share), 6)) if self.share < 1 else math.inf

    def option_warnings(self, run: ResolvedRun) -> Iterator[str]:
        if run["max_new_tokens"] < (limit := self.length_limit(run.task_defaults)):
            remedy = f"--max-new-tokens {limit}" if math.isfinite(limit) else "a smaller --soft-overlong"
            yield f"the length penalty reaches this task's right answers: give {remedy}"

    def __call__(self, rollout: Rollout, state: Any) -> Shaped:
        limit = rollout.mask.shape[-1]
        penalty = overlong_penalty(rollout.extents, limit=limit, buffer=self.share * limit)
        metrics = {"overlong_penalty": masked_mean(penalty, rollout.mask.any(-1))}
        return Shaped(rollout.with_reward(penalty), metrics=metrics)


class MaskTruncated(Shaping):
    """The shaping that takes the loss from completions that were cut off. Their rewards still count in their groups.

    An episode with a turn that was cut off keeps its loss: that action was taken, so the reward is a true one.
    """

    adds_reward = False

    def __call__(self, rollout: Rollout, state: Any) -> Shaped:
        return Shaped(rollout.replace(mask=rollout.mask & ~rollout.truncated[..., None]))
