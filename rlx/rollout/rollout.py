"""The batch that passes from sampling to the update."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from rlx.models.base import Prompts, Sequences, extents
from rlx.tasks.tool_calls import FAULTS


class Rollout(struct.PyTreeNode):
    """A sampled and scored batch: B prompts with G completions each, of at most T tokens, and K rewards.

    In an episode, the environment's replies lie in `tokens` between the turns, outside the mask.

    Attributes:
        prompt_ids: `[B]`, each prompt's index among the task's. A prompt that is drawn twice makes two groups.
        prompts: the prompts' `tokens` and `mask`, each `[B, P]` and padded on the left.
        tokens: `[B, G, T]`, exactly as they were sampled.
        mask: `[B, G, T]`, true at the policy's own tokens, including the one that ends a completion.
        logprobs: `[B, G, T]`, under the policy that sampled. With `--correction`, an estimator gets them under the
            policy with which the step began.
        entropies: `[B, G, T]`, of the distribution that each token was drawn from.
        truncated: `[B, G]`, true where the length limit cut a completion off.
        correct: `[B, G]`, true where a completion passes the reward that decides what is correct.
        rewards: `[B, G, K]`, after conditions and gates. NaN where a reward gave no score.
        total_reward: `[B, G]`, the weighted sum of the rewards. NaN where none gave a score.
        reward_weights: `[B, K]`, the same for every prompt.
        step_rewards: `[B, G, T]`, at the last token of each step of reasoning, and NaN elsewhere.
            None unless a part needs "step rewards".
        token_rewards: `[B, G, T]`, the part of `total_reward` that single tokens earn. None until a shaping adds some.
        ref_logprobs: `[B, G, T]`, under the reference. None unless a part needs "reference".
        values: `[B, G, T]`, the critic's value of the state before each token. None unless a part needs "values".
        turns: `[B, G, T]`, each action token's turn, from 1, and 0 elsewhere. None without an environment.
        hindsight: prompts `[B, G, P]` that tell each episode's outcome. None unless a part needs "hindsight".
        has_cut_turn: `[B, G]`, true where the length limit of a turn cut an action off. None without an environment.
        tool_calls: `[B, G, 6]`, the count of an episode's calls, and then of those that raised, named no tool, were
            malformed, ran out of time and gave too long an output. None without tools.
        teacher_logprobs: `[B, G, T]`, under the `--teacher`. None unless a part needs "teacher".
        columns: each numeric column of the data, `[B]`, with NaN in an empty cell. None unless a part needs "columns".
        experts: `[B, G, P - 1 + T, layers, active experts]`, those that the sampler sent each token through, by its
            position from the prompt's first token. None for a dense model.
    """

    prompt_ids: jax.Array
    prompts: Prompts
    tokens: jax.Array
    mask: jax.Array
    logprobs: jax.Array
    entropies: jax.Array
    truncated: jax.Array
    correct: jax.Array
    rewards: jax.Array
    total_reward: jax.Array
    reward_weights: jax.Array
    step_rewards: jax.Array | None = None
    token_rewards: jax.Array | None = None
    ref_logprobs: jax.Array | None = None
    values: jax.Array | None = None
    turns: jax.Array | None = None
    hindsight: Prompts | None = None
    has_cut_turn: jax.Array | None = None
    tool_calls: jax.Array | None = None
    teacher_logprobs: jax.Array | None = None
    columns: dict[str, jax.Array] | None = None
    experts: jax.Array | None = None

    @property
    def sequences(self) -> Sequences:
        """The `prompts`, `tokens` and `mask`, as `logprobs` and `hidden_states` take them."""
        return Sequences(self.prompts, self.tokens, self.mask)

    @property
    def lengths(self) -> jax.Array:
        """The number of the policy's own tokens in each completion, `[B, G]`."""
        return self.mask.sum(-1)

    @property
    def extents(self) -> jax.Array:
        """The number of tokens `[B, G]` that count against the length limit, which includes an environment's."""
        return extents(self.mask)

    def sum_by_turn(self, values: Any) -> jax.Array:
        """Sum the tokens' values `[B, G, T]` over each turn. The result is `[B, G, T]`, with the first turn at 0."""
        assert self.turns is not None
        add_up = functools.partial(jax.ops.segment_sum, num_segments=self.mask.shape[-1])
        return jax.vmap(jax.vmap(add_up))(jnp.where(self.mask, values, 0), self.turns - 1)

    def by_token(self, turn_values: jax.Array) -> jax.Array:
        """Give each action token `[B, G, T]` its turn's value, from an array laid out as `sum_by_turn` returns it."""
        assert self.turns is not None
        return jnp.where(self.mask, jnp.take_along_axis(turn_values, jnp.maximum(self.turns - 1, 0), -1), 0)

    @property
    def scored_mask(self) -> jax.Array:
        """The mask `[B, G, T]` without the completions that no reward scored."""
        return self.mask & ~jnp.isnan(self.total_reward)[..., None]

    @property
    def rewards_by_token(self) -> jax.Array:
        """Each token's own reward `[B, G, T]`, with the rest of `total_reward` at a completion's last token."""
        own = jnp.zeros(self.mask.shape) if self.token_rewards is None else self.token_rewards
        is_last = self.mask & (jnp.cumsum(self.mask, -1) == self.lengths[..., None])
        return jnp.where(self.scored_mask, own + is_last * (self.total_reward - own.sum(-1))[..., None], 0)

    def with_reward(self, reward: jax.Array) -> Self:
        """Add one more reward `[B, G]`, of weight 1. An unscored completion stays unscored."""
        reward = jnp.where(jnp.isnan(self.total_reward), jnp.nan, reward)
        return self.replace(
            rewards=jnp.concatenate([self.rewards, reward[..., None]], -1),
            reward_weights=jnp.pad(self.reward_weights, [(0, 0), (0, 1)], constant_values=1),
            total_reward=self.total_reward + reward,
        )

    def with_token_rewards(self, rewards: jax.Array) -> Self:
        """Add one more reward, of weight 1, that each token `[B, G, T]` earns a part of."""
        rewards = jnp.where(self.mask, rewards, 0)
        earlier = 0 if self.token_rewards is None else self.token_rewards
        return self.with_reward(rewards.sum(-1)).replace(token_rewards=earlier + rewards)


def masked_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    """Return the mean of the unmasked values, or 0 for an empty mask."""
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)


def cut_off(truncated: Any, has_cut_turn: Any) -> dict[str, Any]:
    """Flag the completions that a length limit cut, under the names of their shares. An episode has two limits."""
    if has_cut_turn is None:
        return {"completions/clipped_ratio": truncated}
    by_limit = {"episodes/cut_turn_ratio": has_cut_turn, "episodes/out_of_tokens_ratio": truncated}
    return {"completions/clipped_ratio": truncated | has_cut_turn, **by_limit}


def tool_metrics(tool_calls: Any) -> dict[str, Any]:
    """Return the calls in an episode, and the shares of all calls that went wrong. The first two are TRL's."""
    if tool_calls is None:
        return {}
    means = tool_calls.reshape(-1, tool_calls.shape[-1]).mean(0)
    shares = means[1:] / (means[0] + (means[0] == 0))
    by_fault = {f"tools/{fault}_frequency": share for fault, share in zip(FAULTS, shares, strict=True)}
    return {"tools/call_frequency": means[0], "tools/failure_frequency": shares.sum(), **by_fault}


def rollout_metrics(rollout: Rollout) -> dict[str, jax.Array]:
    total, lengths = rollout.total_reward, rollout.lengths
    episode_metrics = {} if rollout.turns is None else {"episodes/mean_turns": rollout.turns.max(-1).mean()}
    return episode_metrics | {
        "reward": jnp.nanmean(total),
        "reward_std": jnp.nanmean(jnp.nanstd(total, axis=-1)),
        # Negated, so that a group with no score at all counts as tied.
        "frac_reward_zero_std": jnp.mean(~(jnp.nanmax(total, -1) > jnp.nanmin(total, -1))),
        "correct": rollout.correct.mean(),
        "entropy": masked_mean(rollout.entropies, rollout.mask),
        "sampled_tokens": lengths.sum(),
        "completions/mean_length": lengths.mean(),
        "completions/mean_right_length": masked_mean(lengths, rollout.correct),
        "completions/mean_wrong_length": masked_mean(lengths, ~rollout.correct),
        **{name: flags.mean() for name, flags in cut_off(rollout.truncated, rollout.has_cut_turn).items()},
        **tool_metrics(rollout.tool_calls),
    }
