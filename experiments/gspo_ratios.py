"""Token and sequence ratios against length.

A policy draws each token of a completion from a table of logits, and has since moved a little, as after a few updates.
The reward is 1 where most tokens are even. PPO here has an exact critic, and GRPO and GSPO z-score groups of 8. A
gradient's noise is its variance over batches, over the squared size of its mean, so that the methods' scales drop out.
The losses and clip fractions are those of `rlx.recipes`, with the papers' clip ranges. The size of the move was
chosen on pilot seeds, so that GRPO clips some tokens. Intervals are over random policies.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import binom

from experiments.harness.drawing import draw_lines
from experiments.harness.trial import Trial
from experiments.harness.values import average, gap, last, ratio
from experiments.harness.verdicts import ByConstruction, Criterion, Identity, Precondition
from rlx.kernels import gae, group_normalize, sequence_ratio, token_ratio
from rlx.recipes import Tokens, grpo, gspo, ppo

CLAIM = (
    "As completions grow, the sequence ratio settles while token ratios do not. Off policy, GSPO clips far more "
    "tokens than GRPO, and yet its gradient is less noisy."
)
SOURCE = "GSPO, arXiv:2507.18071"
PRECONDITIONS = {
    "clip": Precondition(
        "share of tokens that GRPO clips, at the longest length",
        average("clipped", arm="GRPO", length=last),
        above=0.005,
        below=0.05,
    )
}
CRITERIA = {
    "noise": Criterion(
        "log of GSPO's gradient noise over GRPO's, at the longest length",
        lambda values: gap("noise", "GSPO", "GRPO", length=last)(values.assign(noise=np.log(values["noise"]))),
        below=0,
    ),
    "clipping": ByConstruction(
        "share of tokens clipped by GSPO less by GRPO, at the longest length",
        gap("clipped", "GSPO", "GRPO", length=last),
        above=0.1,
    ),
    "spread": Identity(
        "spread of the sequence's log-ratio over a token's, at the longest length",
        ratio("spread", "sequence", "token", length=last),
        below=0.2,
    ),
}
SETTINGS = {
    "quick": {"lengths": [3], "drift": 0.05, "batches": 8, "seeds": 1},
    "full": {"lengths": [5, 17, 65, 257], "drift": 0.12, "batches": 512, "seeds": 20, "pilot_seeds": 20},
}
RECIPES = {"PPO": ppo(kl_coef=0), "GRPO": grpo(kl_coef=0, clip_high=0.27), "GSPO": gspo()}
VOCABULARY, PROMPTS, GROUP = 16, 4, 8


@functools.partial(jax.jit, static_argnames="batches")
def gradients(key: jax.Array, old: jax.Array, new: jax.Array, value_table: jax.Array, batches: int) -> dict:
    def of_batch(key: jax.Array) -> dict:
        length = value_table.shape[0]
        tokens = jax.random.categorical(key, old, shape=(PROMPTS, GROUP, length))
        mask, even, old_logp = jnp.ones(tokens.shape, bool), tokens % 2 == 0, jax.nn.log_softmax(old)[tokens]
        rewards = 2 * even.sum(-1) > length
        values = value_table[jnp.arange(length), even.cumsum(-1) - even]
        by_token, _ = gae(jnp.zeros(tokens.shape).at[..., -1].set(rewards), values, mask, gamma=1, lam=0.95)

        def loss(logits: jax.Array, name: str) -> tuple[jax.Array, jax.Array]:
            advantages = by_token if name == "PPO" else group_normalize(rewards)[..., None]
            batch = Tokens(jax.nn.log_softmax(logits)[tokens], old_logp, None, advantages, mask)
            value, metrics = RECIPES[name].loss(batch, [RECIPES[name].token_weights(mask)])
            return value, metrics["clip_ratio/region_mean"].mean()

        pair = (jax.nn.log_softmax(new)[tokens], old_logp, mask)
        spreads = {"token": jnp.log(token_ratio(*pair)).std(), "sequence": jnp.log(sequence_ratio(*pair)).std()}
        return {name: jax.grad(loss, has_aux=True)(new, name) for name in RECIPES} | spreads

    return jax.lax.map(of_batch, jax.random.split(key, batches))


def one_policy(seed: int, length: int, drift: float, batches: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    old = rng.normal(size=VOCABULARY)
    old[::2] += np.log(np.exp(old[1::2]).sum() / np.exp(old[::2]).sum())  # Half even, so that groups stay mixed.
    position, so_far = np.ogrid[:length, :length]
    value_table = binom.sf(length // 2 - so_far, length - position, 0.5)
    found = gradients(jax.random.PRNGKey(seed), old, old + drift * rng.normal(size=VOCABULARY), value_table, batches)
    rows = [{"arm": name, "spread": float(found[name].mean())} for name in ("token", "sequence")]
    for name in RECIPES:
        gradient, clipped = map(np.asarray, found[name])
        variance = gradient.var(0, ddof=1).sum()
        noise = variance / (np.square(gradient.mean(0)).sum() - variance / batches)
        rows.append({"arm": name, "noise": noise, "clipped": clipped.mean()})
    return pd.DataFrame(rows).assign(seed=seed, length=length)


def measure(trial: Trial, lengths: list[int], drift: float, batches: int) -> pd.DataFrame:
    return pd.concat(one_policy(seed, length, drift, batches) for length in lengths for seed in trial.seeds)


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(11, 3.6)
    labels = {
        "spread": "standard deviation of the log-ratio",
        "noise": "gradient noise",
        "clipped": "share of tokens clipped",
    }
    for axes, (column, label) in zip(figure.subplots(1, 3), labels.items(), strict=True):
        draw_lines(axes, values.dropna(subset=column), "length", column, label)
        axes.set(xscale="log", yscale="linear" if column == "clipped" else "log", xlabel="length (tokens)")
        axes.legend()
