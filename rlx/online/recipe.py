"""A Recipe is an algorithm: a bundle of parts that the trainer calls without knowing which they are."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from rlx import kernels
from rlx.online.parts import EMPTY, Estimator, Keep, LossTerm, Part, Shaping, Tokens

WEIGHTINGS = ("token", "sequence", "constant", "sum")


class Critic(struct.PyTreeNode):
    """A second transformer with a value head. It starts from the policy's weights and has an optimizer of its own.

    Attributes:
        lr_scale: its learning rate over the policy's.
        clip: how far its values may move from the rollout's before the loss stops paying. None for any distance.
        pretrain_steps: the first steps, in which it alone is trained.
    """

    lr_scale: float = 1.0
    clip: float | None = None
    pretrain_steps: int = 0


class Recipe(struct.PyTreeNode):
    """An online RL algorithm, as a bundle of parts. `replace` swaps any of them.

    The loss is the sum, over the terms and the tokens, of a token's weight times its loss.

    Attributes:
        advantages: how rewards become advantages.
        surrogate: the policy-gradient loss.
        weighting: a mode of `kernels.token_weights`, or "sum" for the mean over completions of their tokens' sum.
        penalties: further loss terms.
        keep: which groups to train on. None keeps all.
        shaping: changes to the rewards, in order.
        critic: for an estimator that needs values.
        reset_reference_every: the steps after which the reference becomes a copy of the policy. None for never.
        defaults: training options that the method needs, such as several minibatches. The user's own come first.
    """

    advantages: Estimator
    surrogate: LossTerm
    weighting: str = struct.field(pytree_node=False)
    penalties: tuple[LossTerm, ...] = ()
    keep: Keep | None = None
    shaping: tuple[Shaping, ...] = ()
    critic: Critic | None = None
    reset_reference_every: int | None = None
    defaults: Mapping[str, Any] | None = struct.field(pytree_node=False, default=None)

    @property
    def terms(self) -> tuple[LossTerm, ...]:
        """The surrogate and the penalties."""
        return (self.surrogate, *self.penalties)

    @property
    def parts(self) -> tuple[Part, ...]:
        """All the parts, in the order in which a step calls them."""
        return (*([] if self.keep is None else [self.keep]), *self.shaping, self.advantages, *self.terms)

    @property
    def needs(self) -> set[str]:
        """What any of the parts needs."""
        return {need for part in self.parts for need in part.needs}

    def token_weights(self, mask: jax.Array) -> jax.Array:
        """Return each token's weight `[B, G, T]` under the recipe's `weighting`."""
        if self.weighting == "sum":
            return kernels.token_weights(mask, "constant", budget=1)
        return kernels.token_weights(mask, self.weighting)

    def vocabulary_sums(self, logp: jax.Array, old_logp: jax.Array) -> dict[int, jax.Array]:
        """Sum `over_vocabulary` for each term that needs it, by the term's number."""
        terms = {number: term for number, term in enumerate(self.terms) if "vocabulary" in term.needs}
        return {number: term.over_vocabulary(logp, old_logp).sum(-1) for number, term in terms.items()}

    def loss(
        self, tokens: Tokens, weights: list[jax.Array], sums: Mapping[Any, jax.Array] = EMPTY
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Return the loss under each term's `weights` and vocabulary `sums`, and the terms' metrics of each token."""
        loss, metrics = jnp.float32(0), dict[str, jax.Array]()
        for number, (term, term_weights) in enumerate(zip(self.terms, weights, strict=True)):
            key = None if tokens.key is None else jax.random.fold_in(tokens.key, number)
            token_loss, term_metrics = term(tokens._replace(key=key, vocabulary_sum=sums.get(number, 0.0)))
            loss += jnp.sum(term_weights * jnp.where(tokens.mask, token_loss, 0))
            metrics |= term_metrics
        return loss, metrics
