"""All of GRPO on three calls. A tiny model learns to say a digit four times, from random weights."""

import time

import jax
import numpy as np
import optax

import rlx
from rlx import kernels

model, reference = rlx.load("tiny"), rlx.load("tiny")
trainer = model.trainer(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(5e-4)))


def reward(digit: int, text: str) -> float:
    return text.count(str(digit)) / 4


@jax.jit
def loss(logp: jax.Array, old: jax.Array, ref: jax.Array, advantages: jax.Array, mask: jax.Array) -> jax.Array:
    clipped = kernels.clipped_loss(kernels.token_ratio(logp, old, mask), advantages[..., None], low=0.2, high=0.2)
    per_token = clipped + 0.04 * kernels.kl_estimate(logp, ref, "k3")
    return (kernels.token_weights(mask, "sequence") * per_token).sum()


rng = np.random.default_rng(0)
for step in range(201):
    digits = rng.integers(10, size=16)
    drawn = model.generate([f"say {digit}" for digit in digits], group_size=8, max_new_tokens=4, seed=step)
    rewards = np.array([[reward(d, text) for text in texts] for d, texts in zip(digits, drawn.texts, strict=True)])
    advantages = kernels.group_normalize(rewards)
    metrics = trainer.update(loss, drawn, drawn.logprobs, reference.token_logprobs(drawn), advantages, drawn.mask)
    if step % 20 == 0:
        print(f"step {step:3}  reward {rewards.mean():.3f}  grad_norm {metrics['grad_norm']:.2f}")

print("saved to", trainer.save(time.strftime("runs/own-loop-%Y%m%d-%H%M%S")))
