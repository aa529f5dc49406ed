"""PPO-HSC's library of right answers that differ from each other, as arrays of a fixed size."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

NOTHING = -1


class Trajectories(NamedTuple):
    prompt_ids: jax.Array  # [...], and NOTHING at a place that is empty.
    tokens: jax.Array  # [..., T], and NOTHING where the model wrote none.
    embeddings: jax.Array  # [..., W]

    @property
    def present(self) -> jax.Array:
        return self.prompt_ids != NOTHING

    def joined(self, others: "Trajectories") -> "Trajectories":
        return jax.tree.map(lambda *both: jnp.concatenate(both), self, others)


class Metric(struct.PyTreeNode):
    duplicate: float  # Up to this distance, two answers count as one.
    centred: bool = struct.field(pytree_node=False)

    def centre(self, shelf: Trajectories, group: Trajectories) -> jax.Array:
        """Return the mean embedding. The answers to one prompt share it, which would leave every cosine near 1.

        Wrong answers count too: about their own mean, any two right ones would lie as far apart as can be.
        """
        every = shelf.joined(group)
        counted = jnp.concatenate([shelf.present, (group.tokens != NOTHING).any(-1)]) & self.centred
        return jnp.where(counted[:, None], every.embeddings, 0).sum(0) / jnp.maximum(counted.sum(), 1)

    def __call__(self, each: Trajectories, centre: jax.Array) -> jax.Array:
        """Return (1 - cos) / 2 `[n, n]`, and infinity from an answer to itself and to an empty place."""
        x = each.embeddings - centre
        x /= jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
        apart = jnp.clip((1 - x @ x.T) / 2, 0, 1)
        # Rounding must neither part an answer from its copy, nor make a pair's two distances differ.
        same = (each.prompt_ids[:, None] == each.prompt_ids) & (each.tokens[:, None] == each.tokens).all(-1)
        apart = jnp.where(same, 0, jnp.minimum(apart, apart.T))
        return jnp.where(each.present & ~jnp.eye(len(x), dtype=bool), apart, jnp.inf)


class Library(NamedTuple):
    """S shelves of N places, oldest member first. A shelf goes to the first owner to need one, for good."""

    owners: jax.Array  # [S]: a prompt's id, or NOTHING.
    shelves: Trajectories  # [S, N]

    @classmethod
    def empty(cls, shelves: int, places: int, length: int, width: int) -> "Library":
        ids, tokens = jnp.full((shelves, places), NOTHING), jnp.full((shelves, places, length), NOTHING)
        return cls(jnp.full(shelves, NOTHING), Trajectories(ids, tokens, jnp.zeros((shelves, places, width))))

    def members(self, owner: jax.Array) -> Trajectories:
        """Return a shelf's members `[N]`, none of them present where `owner` has no shelf."""
        shelf = jax.tree.map(lambda x: x[jnp.argmax(self.owners == owner)], self.shelves)
        return shelf._replace(prompt_ids=jnp.where((self.owners == owner).any(), shelf.prompt_ids, NOTHING))

    def kept_answers(self) -> list[tuple[int, list[list[int]]]]:
        """List each member's prompt id and the tokens of each of its turns, for `rlx.library`."""
        ids, tokens, _ = (x[self.shelves.present] for x in self.shelves)
        runs = (itertools.groupby(answer, lambda token: token == NOTHING) for answer in tokens.tolist())
        turns = ([list(run) for is_gap, run in each if not is_gap] for each in runs)
        return list(zip(ids.tolist(), turns, strict=True))

    def with_group(self, owner: jax.Array, group: Trajectories, metric: Metric) -> "Library":
        """Offer `owner`'s shelf each present member of `group` `[G]` in turn."""
        usable = 2 * (self.owners == owner) + (self.owners == NOTHING)
        at = jnp.where((usable.max() > 0) & group.present.any(), jnp.argmax(usable), len(usable))
        shelf = self.members(owner)
        centre = metric.centre(shelf, group)
        shelf, _ = jax.lax.scan(lambda old, new: (offer(old, new, metric, centre), None), shelf, group)
        return jax.tree.map(lambda every, one: every.at[at].set(one, mode="drop"), self, Library(owner, shelf))


def offer(shelf: Trajectories, new: Trajectories, metric: Metric, centre: jax.Array) -> Trajectories:
    """Add `new`, unless it duplicates a member.

    A full shelf then loses the member that is closest to a neighbour, which may be the new one. The two closest always
    tie, so their second neighbours decide, and after those the younger goes.
    """
    every = shelf.joined(jax.tree.map(lambda x: x[None], new))
    first, second = -jax.lax.top_k(-metric(every, centre), 2)[0].T
    refused, age = ~new.present | (first[-1] <= metric.duplicate), jnp.arange(len(first))
    leaving = jnp.where(refused, age[-1], jnp.lexsort((-age, second, first, every.present))[0])
    return jax.tree.map(lambda x: x[age[:-1] + (age[:-1] >= leaving)], every)
