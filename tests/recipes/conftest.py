import numpy as np
import pytest

from rlx.models.base import Prompts
from rlx.rollout.rollout import Rollout


@pytest.fixture
def rollout_of():
    """From rewards `[B, G]` or `[B, G, K]`, of which the first says what is correct."""

    def make(rewards, lengths=1, limit=None, **fields):
        rewards = np.atleast_3d(np.array(rewards, np.float32))
        lengths = np.broadcast_to(lengths, rewards.shape[:2])
        mask = np.arange(limit or lengths.max()) < lengths[..., None]
        zeros, groups = np.zeros(mask.shape, np.float32), len(rewards)
        total = np.where(np.isnan(rewards).all(-1), np.nan, np.nansum(rewards, -1))
        sampled = (np.arange(groups), Prompts.pad([[0]] * groups, 2), zeros.astype(int), mask, zeros, zeros)
        scored = (rewards[..., 0] >= 1, rewards, total, np.ones((groups, rewards.shape[-1]), np.float32))
        rollout = Rollout(*sampled, np.zeros(lengths.shape, bool), *scored)
        return rollout.replace(**{name: np.array(value) for name, value in fields.items()})

    return make
