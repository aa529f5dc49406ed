"""A model of one's own: a gated convolution (Dauphin et al., 2017), in place of the built-in transformer.

    rlx train grpo --model examples/own_model.py:gated_conv --task sort --difficulty 6 --out runs/conv
    rlx train grpo --out runs/conv --resume --steps 400
    rlx sweep grpo --model examples/own_model.py:gated_conv --task sort --difficulty 6 --grid width=16,32
    rlx eval runs/conv

The keywords of `gated_conv` are options: `--width`, `--layers` and `--kernel-size`.
"""

import jax
from flax import nnx


class Block(nnx.Module):
    """Mixes each token with those before it, channel by channel, and then gates the channels."""

    def __init__(self, width: int, kernel_size: int, rngs: nnx.Rngs) -> None:
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.conv = nnx.Conv(width, 2 * width, kernel_size, padding="CAUSAL", rngs=rngs)
        self.out = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.out(nnx.glu(self.conv(self.norm(x))))


class GatedConv(nnx.Module):
    """From tokens `[N, T]` to logits `[N, T, V]`."""

    def __init__(self, vocab_size: int, width: int, layers: int, kernel_size: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(vocab_size, width, rngs=rngs)
        self.blocks = nnx.List([Block(width, kernel_size, rngs) for _ in range(layers)])
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.unembed = nnx.Linear(width, vocab_size, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.unembed(self.norm(x))


def gated_conv(vocab_size: int, rngs: nnx.Rngs, width: int = 32, layers: int = 3, kernel_size: int = 8) -> GatedConv:
    return GatedConv(vocab_size, width, layers, kernel_size, rngs)
