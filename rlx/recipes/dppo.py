from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from flax import struct
from pydantic import PositiveFloat

from rlx.config.schema import Idle
from rlx.kernels import token_ratio
from rlx.online.parts import LossTerm, Metrics, Tokens
from rlx.online.recipe import Recipe
from rlx.recipes.declare import SEVERAL_UPDATES, published
from rlx.recipes.parts import GroupZScore, clip_metrics

_DELTAS = {"tv": 0.15, "kl": 0.05}
_NEVER_MOVES = Idle(
    lambda run: run.is_on_policy and not run["staleness"],
    "while the policy is the sampler itself: give --staleness, or --minibatches or --epochs above 1",
)


@published("dppo")
def dppo(
    divergence: Annotated[Literal["tv", "kl"], "Total variation, or KL(sampler || policy).", _NEVER_MOVES] = "tv",
    delta: Annotated[
        PositiveFloat | None, "The largest divergence of a token. Default: 0.15 for tv, and 0.05 for kl.", _NEVER_MOVES
    ] = None,
) -> Recipe:
    """DPPO (arXiv:2602.04879): bounds how much probability a token has moved since it was sampled, and not its ratio.

        D_it = |p - q| for tv, or q log(q / p) + (1 - q) log((1 - q) / (1 - p)) for kl
        M_it = 0 if D_it > delta and A_i (p - q) > 0, and otherwise 1
        J = mean_i sum_t M_it rho_it A_i / max_new_tokens,   A_i = r_i - mean r

    p and q are the token's probabilities under the policy and the sampler. These are the paper's binary divergences,
    which treat all the other tokens as one. The values of delta, the uncapped ratio, and Dr. GRPO's advantage and
    average are those of verl's example.
    """
    mask = DivergenceMask(divergence, delta or _DELTAS[divergence])
    return Recipe(GroupZScore(scale=False), mask, weighting="constant", defaults=SEVERAL_UPDATES)


class DivergenceMask(LossTerm):
    divergence: str = struct.field(pytree_node=False)
    delta: float

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, Metrics]:
        # The paper anchors the region at the sampler. The ratio starts from `old_logp`, as `--correction` has the rest.
        logp, logq = jax.lax.stop_gradient(tokens.logp), tokens.sampler_logp
        gain = jnp.exp(logp) - jnp.exp(logq)
        is_far = (jnp.abs(gain) if self.divergence == "tv" else _binary_kl(logq, logp)) > self.delta
        below, above = is_far & (gain < 0) & (tokens.advantages < 0), is_far & (gain > 0) & (tokens.advantages > 0)
        ratio = token_ratio(tokens.logp, tokens.old_logp, tokens.mask)
        return jnp.where(below | above, 0, -ratio * tokens.advantages), clip_metrics(below, above)


def _binary_kl(logq: jax.Array, logp: jax.Array) -> jax.Array:
    other_q, other_p = (jnp.maximum(-jnp.expm1(x), 1e-8) for x in (logq, logp))  # A probability can round to 1.
    return jnp.exp(logq) * (logq - logp) + other_q * jnp.log(other_q / other_p)
