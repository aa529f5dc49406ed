"""A Recipe is an algorithm: a bundle of parts that the trainer calls without knowing which they are.

Parts are pytree dataclasses. Their numbers are leaves, so runs that differ only in those share one
compiled program.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
from flax import struct

from rlx.models.transformer import Transformer
from rlx.online.rollout import Rollout

Metrics = Mapping[str, jax.Array]


class Models(NamedTuple):
    """The policy that sampled a rollout, and the reference if a loss term has asked for one."""

    policy: Transformer
    reference: Transformer | None


class Estimate(NamedTuple):
    advantages: jax.Array  # [B, G, T], or [B, G, 1] for one a completion.
    state: Any = ()
    metrics: Metrics = MappingProxyType({})  # Scalars.


class Estimator(struct.PyTreeNode):
    """Turns a whole rollout into advantages. It may keep a state, which is checkpointed with the run."""

    @property
    def smallest_group(self) -> int:
        return 1

    def init(self) -> Any:
        return ()

    def __call__(self, rollout: Rollout, state: Any, models: Models) -> Estimate:
        raise NotImplementedError


class Tokens(NamedTuple):
    """What a loss sees of some whole groups, `[b, G, T]`. Masked log-probabilities are 0."""

    logp: jax.Array  # Of the policy being trained: the gradient flows through this alone.
    old_logp: jax.Array
    ref_logp: jax.Array | None
    advantages: jax.Array
    mask: jax.Array


class LossTerm(struct.PyTreeNode):
    """A part of the loss: the surrogate, or a penalty."""

    @property
    def needs_reference(self) -> bool:
        return False

    def weights(self, minibatch: Rollout, recipe_weights: jax.Array) -> jax.Array:
        """Each token's weight `[B, G, T]`, fixed over the whole minibatch before devices split it."""
        return recipe_weights

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, Metrics]:
        """The loss of each token, and metrics of each token, which are logged as their means."""
        raise NotImplementedError


class Recipe(struct.PyTreeNode):
    """The loss is the sum over the terms and tokens of weight x loss.

    Attributes:
        advantages: how rewards become advantages.
        surrogate: the policy-gradient loss.
        weighting: a mode of `kernels.token_weights`.
        penalties: further loss terms.
    """

    advantages: Estimator
    surrogate: LossTerm
    weighting: str = struct.field(pytree_node=False)
    penalties: tuple[LossTerm, ...] = ()

    @property
    def terms(self) -> tuple[LossTerm, ...]:
        return (self.surrogate, *self.penalties)

    @property
    def needs_reference(self) -> bool:
        return any(term.needs_reference for term in self.terms)
