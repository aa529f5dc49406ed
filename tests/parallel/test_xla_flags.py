import importlib.metadata
import os

import jax
import numpy as np
import pytest

from rlx.parallel import xla_flags


def test_a_vmapped_sum_of_squares_is_exact():
    """JAX 0.10.2 gives 1071645696 for the last row, unless the pass is off."""
    rows = np.arange(32769, dtype=np.float32)[:, None] * np.float32([1, 0, 0])
    squares = jax.jit(jax.vmap(lambda row: ((np.eye(3, dtype=np.float32) @ row) ** 2).sum()))
    assert squares(rows)[-1] == 2**30


def test_a_late_import_warns_and_keeps_the_users_flags(monkeypatch):
    jax.devices()
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=dumps")
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.11.2")
    with pytest.warns(UserWarning, match="Import rlx first"):
        xla_flags.avoid_faulty_fusion()
    assert os.environ["XLA_FLAGS"] == "--xla_dump_to=dumps --xla_cpu_experimental_ynn_fusion_type=-reduce"
