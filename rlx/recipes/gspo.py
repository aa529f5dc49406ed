from collections.abc import Iterator
from typing import Annotated

import jax
from jax.lax import stop_gradient

from rlx.config.schema import Follows, Idle
from rlx.kernels import sequence_ratio, token_ratio
from rlx.online.advice import RecentSteps, ResolvedRun
from rlx.online.recipe import Recipe
from rlx.recipes import parts
from rlx.recipes.declare import SEVERAL_UPDATES, ClipHigh, ClipLow, Ddof, published
from rlx.recipes.parts import GroupZScore

# Ten times the paper's range, so that the clip takes about 15% of tokens, as it did in the paper's run.
_WIDER_CLIP = {"clip_low": 3e-3, "clip_high": 4e-3}
# A run's first steps clip many sequences under any range, so the range must also be narrow beside the ratios' spread.
_MAX_CLIPPED, _SPREAD_OVER_CLIP = 0.2, 2.5
_ONE_ADVANTAGE = Idle(
    lambda run: type(run.recipe.advantages) is GroupZScore,
    "where a completion has one advantage: in Python, replace the advantages with some for each token",
)


@published("gspo", short_answers=_WIDER_CLIP)
def gspo(
    clip_low: Annotated[ClipLow, Follows("task")] = 3e-4,
    clip_high: Annotated[ClipHigh, Follows("task")] = 4e-4,
    token_form: Annotated[bool, "Let each token carry its own part of the gradient.", _ONE_ADVANTAGE] = False,
    ddof: Ddof = 0,
) -> Recipe:
    """GSPO (arXiv:2507.18071): GRPO with one ratio for a whole completion, which is clipped as a whole.

        s_i = exp(mean_t log rho_it),   A_i = z(r)_i
        J = mean_i min(s_i A_i, clip(s_i, 1 - clip_low, 1 + clip_high) A_i)

    The token form is the same wherever a completion has one advantage. It is for estimators that give each token
    its own. The clip range is the paper's, for long answers and small steps. The built-in tasks widen it.
    """
    return Recipe(
        advantages=GroupZScore(ddof),
        surrogate=Clipped(sequence_ratio_by_token if token_form else sequence_ratio, clip_low, clip_high),
        weighting="sequence",
        defaults=SEVERAL_UPDATES,
    )


class Clipped(parts.Clipped):
    """The clip of whole sequences, which warns of too narrow a range. Stored runs hash it by its parent's name."""

    def metric_warnings(self, run: ResolvedRun, recent: RecentSteps) -> Iterator[str]:
        clipped, spread = recent.mean("clip_ratio/region_mean"), recent.mean("ratio/sequence_spread")
        # A task's own range was chosen over more steps than these.
        is_narrow = spread >= _SPREAD_OVER_CLIP * self.high and self.high != run.task_defaults.get("clip_high")
        if is_narrow and clipped >= _MAX_CLIPPED:
            # On the built-in tasks, a range of about the spread's size clips as much as the paper's run did.
            yield recent.warning(
                f"the sequence clip takes the gradient from {clipped:.0%} of the tokens, against 15% in its paper",
                recent.lower_learning_rate,
                clip_high=f"--clip-low {spread:.5f} --clip-high {spread * 4 / 3:.5f}",
            )
        else:
            yield from super().metric_warnings(run, recent)


# A stored run hashes the text of each function that its Recipe holds, so even a new docstring would refuse its resume.
def sequence_ratio_by_token(logp: jax.Array, old_logp: jax.Array, mask: jax.Array) -> jax.Array:
    """`[..., T]`: the sequence's ratio at every token, with the gradient of that token alone."""
    return stop_gradient(sequence_ratio(logp, old_logp, mask))[..., None] * token_ratio(logp, stop_gradient(logp), mask)
