"""The shape of a transformer, and the built-in sizes."""

import dataclasses
from typing import Any, Literal

from rlx.config.schema import Options, Size
from rlx.errors import UserError

BYTE_VOCABULARY = 257  # Every byte, and the end token.


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Llama 3's longer context. A pair of RoPE's elements is judged by its turns within `original_context`.

    With `slow_turns` or fewer it turns `factor` times more slowly, and with `fast_turns` or more it is left alone.
    """

    factor: float
    slow_turns: float
    fast_turns: float
    original_context: int


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Everything that fixes a transformer's maths. The defaults describe a Llama."""

    vocab_size: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    rope_theta: float | None = 10_000.0  # None stands for learned positions.
    norm: Literal["rms", "offset_rms", "layer"] = "rms"  # The second multiplies by 1 + its weight.
    norm_eps: float = 1e-6
    mlp: Literal["swiglu", "geglu", "gelu"] = "swiglu"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    tied_embeddings: bool = True
    qk_norm: bool = False  # Qwen3 normalises each head's query and key before RoPE.
    rope_scaling: RopeScaling | None = None
    family: str = "llama"  # Hugging Face's `model_type`, which says how the config and the tensors are spelled.
    rope_factor: float = 1.0  # Linear scaling: positions are divided by this.
    no_rope_layers: tuple[int, ...] = ()
    sliding_layers: tuple[int, ...] = ()  # Their queries see only the last `sliding_window` keys, their own included.
    sliding_window: int = 0
    sliding_rope_theta: float = 10_000.0  # In the sliding layers, which no scaling applies to.
    query_scalar: int = 0  # If set, scores are divided by its root, and not by that of the head size.
    post_norms: bool = False  # The outputs of attention and of the MLP are normalised too.
    scaled_embeddings: bool = False  # The inputs are multiplied by the root of the width.
    experts: int = 0  # If set, a layer has that many MLPs of `mlp_width`, and a token takes `active_experts` of them.
    active_experts: int = 0
    normalised_routing: bool = False  # The weights of a token's experts are scaled to sum to 1.

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Architecture":
        """Read what `to_dict` wrote."""
        fields = {name: tuple(x) if isinstance(x, list) else x for name, x in dict(fields).items()}
        scaling = fields.get("rope_scaling")
        a = cls(**{**fields, "rope_scaling": scaling and RopeScaling(**scaling)})
        if "family" in fields:
            return a
        # The first release stored no family, and its four differ in their maths.
        with_rope = "qwen3" if a.qk_norm else "qwen2" if a.qkv_bias and not a.output_bias else "llama"
        return dataclasses.replace(a, family="gpt2" if a.rope_theta is None else with_rope)

    @property
    def projection_widths(self) -> dict[str, list[int]]:
        """The widths of the projections that each matrix of a layer joins. GPT-2 has q, k and v as one."""
        qkv = [heads * self.head_size for heads in (self.heads, self.kv_heads, self.kv_heads)]
        return {
            "qkv": [sum(qkv)] if self.family == "gpt2" else qkv,
            "attention_out": [self.width],
            "mlp_in": [self.mlp_width] * (1 if self.mlp == "gelu" else 2),
            "mlp_out": [self.width],
        }

    @property
    def adapted_matrices(self) -> list[str]:
        """The matrices of a layer that LoRA adapts. It leaves experts and their router alone."""
        return [name for name in self.projection_widths if not (self.experts and name.startswith("mlp"))]

    @property
    def is_unrolled(self) -> bool:
        """Whether the layers are unrolled, which is faster for few. Over more, a scan keeps compilation short."""
        return self.layers <= 4

    def activation_bytes(self, tokens: int) -> int:
        """Estimate what one layer keeps of that many tokens for the backward pass, in float32."""
        per_width, per_mlp_width = (12, 5) if self.is_unrolled else (8, 2)  # A scan keeps only products.
        mlp = per_mlp_width * self.mlp_width
        if self.experts:  # Each choice has a row of inputs and of outputs, and a third of their tiles is spare.
            mlp = 3 * self.active_experts * (mlp + 2 * self.width) // 2
        return 4 * tokens * ((per_width + 2 * self.post_norms) * self.width + mlp)

    def cache_bytes(self, prompt_tokens: int, completion_tokens: int, group_size: int) -> int:
        """Estimate the KV cache of one group while it is sampled, in float32."""
        return 8 * self.layers * self.kv_heads * self.head_size * (prompt_tokens + group_size * completion_tokens)


def built_in(layers: int, width: int, heads: int, experts: int = 0, active_experts: int = 0) -> Architecture:
    """Make a Llama of that shape, or with `experts` a Qwen3-MoE. It reads bytes."""
    if width % heads:
        raise UserError(f"--heads {heads} must divide --width {width}")
    if width // heads % 2:
        raise UserError(f"--width {width} over --heads {heads} is {width // heads}, and RoPE needs an even head size")
    dense = Architecture(BYTE_VOCABULARY, layers, width, 3 * width, heads, heads, width // heads, context=4096)
    if not experts:
        if active_experts:
            raise UserError("--active-experts needs a mixture of experts: give --experts, or --model tiny-moe")
        return dense
    if (active := active_experts or 2) > experts:
        raise UserError(f"--active-experts {active} must be at most --experts {experts}")
    # A lone expert's weight would always be normalised to 1, and its router would get no gradient.
    routing: Any = {"experts": experts, "active_experts": active, "normalised_routing": active > 1}
    return dataclasses.replace(dense, family="qwen3_moe", qk_norm=True, mlp_width=dense.mlp_width // 2, **routing)


SIZES = {
    "tiny": built_in(layers=2, width=64, heads=4),
    "small": built_in(layers=4, width=128, heads=4),
    "medium": built_in(layers=8, width=256, heads=8),
    "tiny-moe": built_in(layers=2, width=64, heads=4, experts=8),
}


class ShapeOptions(Options):
    layers: Size | None = None
    """The number of layers in a built-in model. Default: 2 for tiny, 4 for small, 8 for medium."""
    width: Size | None = None
    """A built-in model's hidden size. Its MLP is three times as wide. Default: 64, 128 or 256, by its size."""
    heads: Size | None = None
    """A built-in model's attention heads. They must cut the width into heads of even size. Default: 4, 4 or 8."""
    experts: Size | None = None
    """The experts in a built-in model's layers, each half as wide as its MLP. Default: 8 for tiny-moe, else none."""
    active_experts: Size | None = None
    """How many of those experts each token goes through. Default: 2."""
