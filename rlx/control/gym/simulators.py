"""The host's half of a Gymnasium environment: live simulators, as a cache of the episodes that a state describes."""

import weakref
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Progress(NamedTuple):
    """The columns of the uint32 array `[..., 3]` that says how far an episode has come."""

    seed: Any  # Of its reset.
    time: Any
    checksum: Any  # Of its actions, observations and rewards so far.

    @classmethod
    def of(cls, array: Any) -> "Progress":
        return cls(array[..., 0], array[..., 1], array[..., 2])


class Outcome(NamedTuple):
    """One step of every copy. Where an episode ended, the first two fields are those of the next one's start."""

    progress: Any
    observation: Any
    final_observation: Any
    reward: Any
    terminated: Any
    truncated: Any


class Simulators:
    """A vector environment, with a record of how far each copy has come. All arrays have a row for each copy."""

    def __init__(self, make: Callable[[], Any], count: int) -> None:
        from gymnasium.vector import AutoresetMode, SyncVectorEnv

        # Gymnasium's own automatic resets take no seed, and an episode without one could not be replayed.
        self._vector = SyncVectorEnv([make] * count, copy=False, autoreset_mode=AutoresetMode.DISABLED)
        self._progress: np.ndarray | None = None
        weakref.finalize(self, self._vector.close)

    def are_at(self, progress: np.ndarray) -> bool:
        return self._progress is not None and np.array_equal(progress, self._progress)

    def step(self, actions: np.ndarray, seeds: np.ndarray) -> Outcome:
        """Step every copy, and reset those whose episode ends with their `seeds`."""
        assert self._progress is not None
        actions = actions.astype(self._vector.single_action_space.dtype)
        observations, rewards, terminated, truncated, _ = self._vector.step(actions.copy())  # It may clip in place.
        final = observations = _flat(observations)
        rewards = rewards.astype(np.float32)
        now = Progress.of(self._progress)
        now.time[:] += 1
        now.checksum[:] = [
            zlib.crc32(seen, zlib.crc32(action.tobytes() + reward.tobytes(), before))
            for seen, action, reward, before in zip(final, actions, rewards, now.checksum.tolist(), strict=True)
        ]
        if (ended := terminated | truncated).any():
            observations = self._reset(ended, seeds)
        return Outcome(self._progress.copy(), observations, final, rewards, terminated, truncated)

    def replay(self, progress: np.ndarray, actions: np.ndarray) -> None:
        """Play each episode again from its seed, with its `actions` `[copies, horizon, ...]`.

        All copies step together, so those with younger episodes mark time, and are reset when their turn comes.
        """
        wanted, copies = Progress.of(progress.astype(np.int64)), np.arange(len(progress))
        self._progress = np.zeros_like(progress)
        self._reset(np.ones(len(copies), bool), wanted.seed)
        for left in range(wanted.time.max(), 0, -1):
            self.step(actions[copies, np.maximum(wanted.time - left, 0)], wanted.seed)
            if (begins := wanted.time == left - 1).any():
                self._reset(begins, wanted.seed)

    def _reset(self, which: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        assert self._progress is not None
        observations, _ = self._vector.reset(seed=seeds.tolist(), options={"reset_mask": which})
        self._progress[which] = 0
        Progress.of(self._progress).seed[which] = seeds[which]
        return _flat(observations)


def _flat(observations: np.ndarray) -> np.ndarray:
    return observations.astype(np.float32).reshape(len(observations), -1)
