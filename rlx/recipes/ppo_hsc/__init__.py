"""PPO-HSC: the recipe, its library of right answers, and the survey that first fills it."""

from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
from flax import struct
from pydantic import Field, NonNegativeFloat, PositiveInt

from rlx.config.schema import Count, Idle
from rlx.models.logprobs import hidden_states
from rlx.online.learner import OnlineLearner
from rlx.online.parts import Estimate, Estimator, Models, Sizes
from rlx.online.recipe import Recipe
from rlx.online.update import State
from rlx.recipes.declare import Share, extends, idle_at_zero, published
from rlx.recipes.ppo import ppo
from rlx.recipes.ppo_hsc.library import NOTHING, Library, Metric, Trajectories
from rlx.recipes.ppo_hsc.survey import Survey, fill_libraries
from rlx.rollout.rollout import Rollout, masked_mean
from rlx.supervised.learner import Frozen
from rlx.training.learner import Report

_NO_BONUS = Idle(lambda run: run["bonus_weight"] == 0, "to training unless --bonus-weight is above 0")
_ONE_SHELF = Idle(lambda run: run["library"] == "global", "unless --library is per-prompt")
_NO_CHARGE, _NO_SURVEY = idle_at_zero("kappa"), idle_at_zero("fill_rollouts")


@published("ppo-hsc", task="brackets")
@extends(
    ppo,
    without=["kl_target", "kl_horizon", "gamma", "whiten", "value_clip", "critic_lr_scale", "entropy_coef"],
    kl_coef=0.01,
)
def ppo_hsc(
    bonus_weight: Annotated[NonNegativeFloat, "The weight of the bonus in the reward. At 0 this is PPO."] = 0.5,
    kappa: Annotated[NonNegativeFloat, "How much a drift from the reference lowers the bonus.", _NO_BONUS] = 1.0,
    plausibility: Annotated[
        Literal["product", "difference"], "Whether the drift scales the bonus, or is subtracted.", _NO_CHARGE, _NO_BONUS
    ] = "product",
    novelty_against: Annotated[
        Literal["library", "group"], "Compare an answer with the library and its group, or its group alone.", _NO_BONUS
    ] = "library",
    library: Annotated[
        Literal["per-prompt", "global"], "Keep a shelf of answers for each prompt, or one for all.", _NO_BONUS
    ] = "per-prompt",
    library_size: Annotated[int, Field(ge=1, le=512), "The most answers on a shelf.", _NO_BONUS] = 16,
    library_prompts: Annotated[PositiveInt, "The most prompts that get a shelf.", _ONE_SHELF, _NO_BONUS] = 1024,
    duplicate_distance: Annotated[Share, "An answer this near to a stored one is not stored.", _NO_BONUS] = 1e-3,
    centre: Annotated[bool, "Subtract the mean embedding of the shelf and the group first.", _NO_BONUS] = True,
    fill_samples: Annotated[PositiveInt, "Samples of each prompt to fill the library.", _NO_SURVEY, _NO_BONUS] = 64,
    fill_rollouts: Annotated[Count, "The most rollouts spent on filling the library before step 1.", _NO_BONUS] = 100,
    **options: Any,
) -> Recipe:
    """PPO-HSC (arXiv:2607.16206): PPO with a bonus for new right answers. The bonus is rlx's reconstruction.

    Only the first part of the paper was available. The library and the encoder follow it. The distance, the reward
    and every default here are this project's own, and have not been checked against the paper or its code.

        d(a, b) = (1 - cos(phi(a), phi(b))) / 2, where phi is the base model's last layer, averaged over an answer
        novelty = the least d to the library and to the group's other right answers, or 1 if there are none
        bonus = right * novelty * exp(-kappa * max(0, mean log pi_old / pi_ref))

    `bonus_weight` times the bonus is added to the reward, and PPO runs as usual, with a fixed KL coefficient.
    """
    plain = ppo(kl_target=0, **options)
    coverage = Coverage(
        inner=plain.advantages,
        metric=Metric(duplicate_distance, centre),
        weight=bonus_weight,
        kappa=kappa,
        multiplies=plausibility == "product",
        consults_library=novelty_against == "library",
        shelves=library_prompts if library == "per-prompt" else None,
        places=library_size,
        filling=Survey(fill_samples, fill_rollouts) if fill_rollouts else None,
    )
    return plain.replace(advantages=coverage)


class Coverage(Estimator):
    """The estimator that adds the bonus to the reward, and leaves the advantages to `inner`."""

    inner: Estimator
    metric: Metric
    weight: float
    kappa: float
    multiplies: bool = struct.field(pytree_node=False)
    consults_library: bool = struct.field(pytree_node=False)
    shelves: int | None = struct.field(pytree_node=False)  # None for one that all prompts share.
    places: int = struct.field(pytree_node=False)
    filling: Survey | None = struct.field(pytree_node=False)

    @property
    def needs(self) -> set[str]:
        return {"reference", *self.inner.needs}

    def init(self, sizes: Sizes) -> Library:
        return Library.empty(self.shelves or 1, self.places, sizes.max_new_tokens, sizes.width)

    def before_training(self, learner: OnlineLearner, frozen: Frozen, state: State, report: Report) -> State:
        return fill_libraries(self.filling, learner, frozen, state, report) if self.filling else state

    def observe(self, rollout: Rollout, state: Library, models: Models) -> Library:
        """Return the library after one rollout of the survey."""
        return self.stored(state, self.owners(rollout), right_answers(rollout, models))

    def __call__(self, rollout: Rollout, state: Library, models: Models) -> Estimate:
        new, owners = right_answers(rollout, models), self.owners(rollout)
        novelty = self.novelty(state, owners, new)
        bonus = self.bonus(rollout, novelty)
        estimate = self.inner(rollout.with_reward(self.weight * bonus), (), models)
        library, mean = self.stored(state, owners, new), masked_mean(novelty, new.present)
        size, shelves = library.shelves.present.sum(), (library.owners != NOTHING).sum()
        metrics = {
            "hsc/bonus": bonus.mean(),
            "hsc/novelty": mean,
            "hsc/novelty_std": masked_mean((novelty - mean) ** 2, new.present) ** 0.5,
            "library/size": size,
            "library/prompts": shelves,
            "library/occupancy": size / (jnp.maximum(shelves, 1) * self.places),
        }
        return estimate._replace(state=library, metrics={**estimate.metrics, **metrics})

    def owners(self, rollout: Rollout) -> jax.Array:
        return rollout.prompt_ids if self.shelves else jnp.zeros_like(rollout.prompt_ids)

    def stored(self, library: Library, owners: jax.Array, new: Trajectories) -> Library:
        return jax.lax.scan(lambda old, group: (old.with_group(*group, self.metric), None), library, (owners, new))[0]

    def novelty(self, library: Library, owners: jax.Array, new: Trajectories) -> jax.Array:
        """Measure each answer's novelty `[B, G]`, against the library as it was before this rollout."""

        def group_novelty(owner: jax.Array, group: Trajectories) -> jax.Array:
            shelf = library.members(owner)
            every = group.joined(shelf) if self.consults_library else group
            return self.metric(every, self.metric.centre(shelf, group))[: len(group.present)].min(-1, initial=1)

        return jax.vmap(group_novelty)(owners, new)

    def bonus(self, rollout: Rollout, novelty: jax.Array) -> jax.Array:
        assert rollout.ref_logprobs is not None
        drift = jnp.where(rollout.mask, rollout.logprobs - rollout.ref_logprobs, 0).sum(-1)
        charge = self.kappa * jnp.maximum(drift / jnp.maximum(rollout.lengths, 1), 0)
        bonus = novelty * jnp.exp(-charge) if self.multiplies else novelty - charge
        return jnp.where(rollout.correct & (rollout.lengths > 0), bonus, 0)


def right_answers(rollout: Rollout, models: Models) -> Trajectories:
    """Embed the answers `[B, G]`, of which only the right ones count as present."""
    assert models.reference is not None
    hidden = hidden_states(models.reference, rollout.sequences.after_reading(), models.microbatches)
    embeddings = hidden.sum(-2) / jnp.maximum(rollout.lengths, 1)[..., None]
    ids = jnp.where(rollout.correct & (rollout.lengths > 0), rollout.prompt_ids[:, None], NOTHING)
    return Trajectories(ids, jnp.where(rollout.mask, rollout.tokens, NOTHING), embeddings)
