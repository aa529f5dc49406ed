"""Walks in a fixed graph (after arXiv:2509.22613): few prompts, whose many right answers RL can lose."""

import string
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from rlx.data.rows import Row
from rlx.rewards.keywords import pass_or_fail
from rlx.rewards.verifier import END, Verifier
from rlx.tasks.builtin.common import builtin_task
from rlx.tasks.task import Task

_NODES = string.ascii_letters + string.digits
_GOALS, _DEGREE, _NEAREST_START = "01234", 3, 3


def walk(
    difficulty: Annotated[int, Field(ge=6, le=32)] = 8,
    sight: Annotated[int, Field(ge=0, description="From how many moves away a demonstration heads for the goal.")] = 1,
) -> Task:
    """Walk from a start to a goal along the edges of one directed graph, in at most as many moves as the difficulty.

    The prompt `k>3=` asks for a walk from `k` to `3`. An answer lists the nodes after the start, and ends when it first
    reaches the goal. The graph is never shown. Demonstrations keep to its edges, but wander until the goal is in sight.
    """
    edges = _edges()
    counts = {goal: _count_walks(edges, _NODES.index(goal), difficulty) for goal in _GOALS}
    distances = {goal: (by_length > 0).argmax(0) for goal, by_length in counts.items()}
    codes, is_edge = list(_NODES.encode()), np.zeros((256, 256), bool)
    is_edge[np.ix_(codes, codes)] = edges

    @pass_or_fail
    @Verifier
    def reaches_goal(prompt: jax.Array, answer: jax.Array) -> jax.Array:
        moves, at_goal = jnp.sum(answer != END), answer == prompt[2]
        is_legal = jnp.asarray(is_edge)[jnp.append(prompt[0], answer[:-1]), answer] | (answer == END)
        return is_legal.all() & at_goal.any() & (at_goal.argmax() + 1 == moves) & (moves <= difficulty)

    def demonstrate(row: Row, rng: np.random.Generator) -> str:
        node, distance, answer = _NODES.index(row["prompt"][0]), distances[row["prompt"][2]], ""
        while distance[node] and len(answer) < difficulty:
            is_closer = distance < distance[node]
            node = rng.choice(np.flatnonzero(edges[node] & (is_closer | (distance[node] > sight))))
            answer += _NODES[node]
        return answer

    def count_answers(row: Row) -> int:
        return int(counts[row["prompt"][2]][:, _NODES.index(row["prompt"][0])].sum())

    rows = [
        {"prompt": f"{start}>{goal}="}
        for goal in _GOALS
        for start, distance in zip(_NODES, distances[goal], strict=True)
        if distance >= _NEAREST_START
    ]
    defaults = {"max_new_tokens": difficulty + 1, "warm_start_steps": 600, "lam_alpha": 40 / difficulty}
    return builtin_task(rows, defaults, rewards=[reaches_goal], demonstrate=demonstrate, count_answers=count_answers)


def _edges() -> np.ndarray:
    """Draw the adjacency matrix `[from, to]`, in which every node has three edges out and three in, and no loop."""
    rng, itself = np.random.default_rng(0), np.eye(len(_NODES), dtype=bool)  # The graph does not change with the seed.
    edges = np.zeros_like(itself)
    while edges.sum() < _DEGREE * len(_NODES):
        drawn = rng.permutation(itself)
        if not (drawn & (edges | itself)).any():
            edges |= drawn
    return edges


def _count_walks(edges: np.ndarray, goal: int, limit: int) -> np.ndarray:
    """Count the walks `[moves, start]` that first reach the goal after exactly 0, 1, ..., `limit` moves."""
    is_goal = np.arange(len(edges)) == goal
    counts = [is_goal.astype(np.int64)]
    for _ in range(limit):
        counts.append(edges @ counts[-1] * ~is_goal)
    return np.stack(counts)
