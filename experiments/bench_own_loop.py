"""The benchmark's GRPO step on the three calls, for `python -m experiments.bench WORKLOAD --own-loop`."""

import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pandas

import rlx
from experiments.harness.workloads import Workload, length_mod_7, make_rows, write_model
from rlx import kernels


@jax.jit
def loss(logp: jax.Array, old: jax.Array, advantages: jax.Array, mask: jax.Array) -> jax.Array:
    clipped = kernels.clipped_loss(kernels.token_ratio(logp, old, mask), advantages[..., None], low=0.2, high=0.2)
    return (kernels.token_weights(mask, "sequence") * clipped).sum()


def train(w: Workload, dtype: str, lr: float) -> pandas.DataFrame:
    """Train on the workload's model and prompts, and give each step's metrics under the names that a run uses."""
    rng = np.random.default_rng(0)
    _, *rows = make_rows(w, rng)
    with tempfile.TemporaryDirectory() as scratch:
        write_model(Path(scratch), w, rng)
        model = rlx.load(scratch)
        trainer = model.trainer(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(lr, weight_decay=0)))
    steps = []
    for step in range(w.steps):
        began, batch = time.perf_counter(), rows[step * w.prompts : (step + 1) * w.prompts]
        prompts = [row["prompt"] for row in batch]
        drawn = model.generate(prompts, group_size=w.group_size, max_new_tokens=w.new_tokens, dtype=dtype, seed=step)
        groups = zip(drawn.texts, batch, strict=True)
        rewards = np.array([length_mod_7(texts, [row["is_tied"]] * len(texts)) for texts, row in groups])
        metrics = trainer.update(loss, drawn, drawn.logprobs, kernels.group_normalize(rewards), drawn.mask)
        metrics["completions/mean_length"] = drawn.mask.sum(-1).mean()
        metrics["frac_reward_zero_std"] = (rewards.std(-1) == 0).mean()
        steps.append(metrics | {"step_time": time.perf_counter() - began})
    return pandas.DataFrame(steps)
