"""A user's own `nnx.Module` as a model: split into structure and weights, measured, and checked."""

import bisect
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from rlx.errors import UserError, blaming
from rlx.models.base import LanguageModel, Uncached, has_windows

_CONTEXT = 1024  # Of a module that states none.
_PROBE_TOKENS = 13
_FORBIDDEN = 1e4  # A logit of this size only rules out its token, and says nothing of the others' scale.


class OwnArchitecture:
    """What `Architecture` is to a transformer, for a module from tokens to logits or one that follows LanguageModel.

    Only its `nnx.Param`s are weights. It runs in evaluation mode, and its other arrays stay as they are in `module`.
    """

    layers = 1  # To the estimates of memory, the whole module is one layer.

    def __init__(
        self, module: Any, name: str = "", origin: Any = None, make: Callable[[int], Any] | None = None
    ) -> None:
        """Copy and check the module. `origin` tells model.json how to rebuild it, and `make` builds it from a seed."""
        name = name or type(module).__name__
        if not isinstance(module, nnx.Module):
            raise UserError(f"the model {name} must be a flax.nnx.Module, not {module!r:.60}")
        self.module: Any = nnx.clone(module)
        self.name, self.origin, self._make = name, origin or {}, make
        self.module.eval()  # With dropout, the trainer would not compute the probabilities that the sampler drew from.
        self.is_cached = hasattr(module, "output_matrix") and hasattr(module, "cache_shape")
        self._parts: Any = nnx.split(self.module, nnx.Param, ...)
        self.params = _weights(self.module, name)
        self.shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.params)
        with blaming(f"the model {name}"):
            self.width, self.vocab_size = self._output_sizes()
            self.context = self._context()
            self._require_causal()

    def init(self, seed: int) -> Any:
        return _weights(self._make(seed), self.name) if seed and self._make else self.params

    def bind(self, params: Any) -> LanguageModel:
        def on_rows(tokens: jax.Array) -> jax.Array:
            # Padding may make a row longer than the context, but no real token lies beyond it.
            logits = self._merge(params)(tokens[:, : self.context])
            return jnp.pad(logits, [(0, 0), (0, tokens.shape[1] - logits.shape[1]), (0, 0)])

        return _Cached(functools.partial(self._merge, params)) if self.is_cached else Uncached(on_rows)

    def activation_bytes(self, tokens: int) -> int:
        """Estimate what the backward pass keeps of that many tokens."""
        return tokens * self._bytes_per_token

    def cache_bytes(self, prompt_tokens: int, completion_tokens: int, group_size: int) -> int:
        """Estimate what one group takes while it is sampled."""
        if self.is_cached:
            return 8 * int(np.prod(self.module.cache_shape)) * (prompt_tokens + group_size * completion_tokens)
        return self.activation_bytes(group_size * (prompt_tokens + completion_tokens))

    def to_dict(self) -> dict[str, Any]:
        """Describe it for model.json. The weights' shapes and the constants' checksum show when a module is another."""
        shapes = {".".join(path): list(x.shape) for path, x in flatten_dict(self.shapes["module"]).items()}
        constants = jax.tree.leaves(nnx.state(self.module, nnx.Not((nnx.Param, nnx.RngState))))
        return {"family": "own", **self.origin, "shapes": shapes, "constants": sum(map(_checksum, constants))}

    def require_as_saved(self, saved: Mapping[str, Any], run: object) -> None:
        now, refusal = self.to_dict(), f"the model {self.name} is not the one that {run} trained"
        for name in saved["shapes"] | now["shapes"]:
            if (before := saved["shapes"].get(name, "absent")) != (after := now["shapes"].get(name, "absent")):
                raise UserError(f"{refusal}: its weight {name} was {before} and is now {after}")
        if not np.isclose(now["constants"], saved["constants"], rtol=1e-5):
            raise UserError(f"{refusal}: its arrays that are no nnx.Param, and so are not saved, have changed")

    def refusal(self, what: str, remedy: str) -> UserError:
        return UserError(f"{what} does not work with a module of your own, as {self.name} is: {remedy}")

    def _merge(self, params: Any) -> Any:
        """Build the module where it is called, since Flax lets it change its variables only in their own trace."""
        weights, (graph, like, constants) = flatten_dict(params["module"]), self._parts
        typed = jax.tree.map_with_path(lambda path, x: jnp.asarray(weights[_names(path)], x.dtype), like)
        return nnx.merge(graph, typed, jax.tree.map(jnp.asarray, constants), copy=True)

    def _forward(self, params: Any, tokens: Any) -> Any:
        """Compute the hidden states of plain rows. Those of a module that is not cached are its logits."""
        module, positions = self._merge(params), jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        return module(tokens, positions, self._attend_to_self, 0)[0] if self.is_cached else module(tokens)

    def _attend_to_self(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, calls: Any, window: Any = None
    ) -> tuple[Any, Any]:
        """Stand in for an `Attend`, so that no two tokens meet and the cache counts the calls."""
        if calls is None or keys.shape[2:] != tuple(self.module.cache_shape[1:]):
            raise UserError(f"the model {self.name} must give attend its cache, and keys that fit its cache_shape")
        return queries + (keys + values).mean(2, keepdims=True), calls + 1

    def _output_sizes(self) -> tuple[int, int]:
        found = jax.eval_shape(self._forward, self.shapes, np.zeros((2, 3), np.int32))
        shape: Any = getattr(found, "shape", ())
        if len(shape) != 3 or shape[:2] != (2, 3) or not jnp.issubdtype(found.dtype, jnp.floating):
            wanted, given = "hidden states [N, T, width]" if self.is_cached else "logits [N, T, V]", shape or found
            raise UserError(
                f"the model {self.name} must return {wanted}, and for tokens (2, 3) it returns {given!s:.60}"
            )
        matrix = self.module.output_matrix() if self.is_cached else None
        if matrix is not None and matrix.shape[1:] != shape[2:]:
            raise UserError(f"the output_matrix of the model {self.name} must be [V, {shape[2]}], not {matrix.shape}")
        return shape[2], shape[2] if matrix is None else len(matrix)

    def _context(self) -> int:
        """Return the module's `context`, or else the length at which a table of positions ends."""

        def fails(length: int) -> bool:
            try:
                return not np.isfinite(jax.jit(self._forward)(self.params, np.zeros((1, length), np.int32))).all()
            except Exception:  # Past its table, a module may fail in any way.
                return True

        stated = getattr(self.module, "context", None)
        if stated is not None and (not isinstance(stated, int | np.integer) or stated < 4):
            raise UserError(f"the context of the model {self.name} must be 4 or more tokens, not {stated!r:.60}")
        if not fails(longest := min(int(stated or _CONTEXT), _CONTEXT)):
            return int(stated or _CONTEXT)
        if np.isinf(self._forward(self.params, np.zeros((1, 3), np.int32))).any():
            raise UserError(f"the model {self.name} returns infinite values: forbid a token with a logit such as -1e9")
        if stated or (found := bisect.bisect(range(1, longest), False, key=fails)) < 4:
            raise UserError(f"the model {self.name} fails or is not finite on {longest} tokens: check its `context`")
        return found

    def _require_causal(self) -> None:
        rng, length = np.random.default_rng(0), min(_PROBE_TOKENS, self.context)
        # A layer that starts at 0 would hide what it reads.
        params = jax.tree.map(lambda x: x + (x == 0) * rng.normal(0, 0.1, x.shape).astype(x.dtype), self.params)
        long = rng.integers(self.vocab_size, size=(2, 1, min(self.context, _CONTEXT)), dtype=np.int32)
        tokens, others = rng.integers(self.vocab_size, size=(2, 2, length), dtype=np.int32)
        forward = functools.partial(jax.jit(self._forward), params)

        def require(found: Any, expected: Any, tolerance: float, fault: str) -> None:
            found, expected = np.asarray(found, np.float32), np.asarray(expected, np.float32)
            usual = np.median(np.abs(expected[np.abs(expected) < _FORBIDDEN]))
            if (np.abs(found - expected) > tolerance * (np.abs(expected) + 4 * usual)).any():
                raise UserError(f"the model {self.name} {fault}")

        def require_causal(tokens: np.ndarray, others: np.ndarray, cuts: Iterable[int]) -> None:
            whole, all_changed = np.asarray(forward(tokens)), np.asarray(forward(others))
            for cut in cuts:
                changed = np.asarray(forward(np.where(np.arange(tokens.shape[1]) < cut, tokens, others)))
                require(changed[:, :cut], whole[:, :cut], 1e-4, "is not causal: its output depends on later tokens")
                if self.is_cached:
                    require(changed[:, cut:], all_changed[:, cut:], 1e-4, "lets tokens meet outside attend")

        with jax.default_matmul_precision("highest"):
            whole = np.asarray(forward(tokens))
            require(forward(np.stack([tokens[0], others[1]]))[0], whole[0], 1e-4, "lets the rows of a batch meet")
            require_causal(tokens, others, range(1, length))
            # A model that works in chunks or windows may leak only further on.
            require_causal(long[0], long[1], [long.shape[-1] // 2 + 1, long.shape[-1] - 1])
            if not self.is_cached:
                fault = "is not causal: it depends on a row's length, or draws random numbers"
                return require(forward(tokens[:, :3]), whole[:, :3], 2e-2, fault)
            backwards = np.broadcast_to(np.arange(length), tokens.shape)[:, ::-1]
            hidden, calls = jax.jit(lambda *x: self._merge(params)(*x, self._attend_to_self, 0))(
                tokens[:, ::-1], backwards
            )
            require(hidden[:, ::-1], whole, 2e-2, "must take each token's place from `positions`")
            require(calls, self.module.cache_shape[0], 0, "must return its cache from cache_shape[0] calls of attend")

    @functools.cached_property
    def _bytes_per_token(self) -> int:
        def kept(rows: int) -> int:
            tokens = np.zeros((rows, length), np.int32)
            saved = jax.eval_shape(lambda params: jax.vjp(lambda x: self._forward(x, tokens), params), self.shapes)
            return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(saved))

        length = min(self.context, 128)
        return (kept(3) - kept(2)) // length


class _Cached:
    """A LanguageModel that builds its module at each call."""

    def __init__(self, build: Callable[[], Any]) -> None:
        module = build()
        self._build, self.cache_shape, self.has_windows = build, tuple(module.cache_shape), has_windows(module)

    def __call__(self, tokens: jax.Array, positions: jax.Array, attend: Any, cache: Any = None) -> tuple[Any, Any]:
        return self._build()(tokens, positions, attend, cache)

    def output_matrix(self) -> jax.Array | None:
        return self._build().output_matrix()


def _checksum(array: Any) -> float:
    """Sum an array so that its order and signs count. A hash would also tell two machines' rounding apart."""
    x = np.nan_to_num(np.array(array, np.complex128).ravel().view(np.float64), posinf=0, neginf=0)
    return float((2 * np.abs(x) + x) @ (2 + np.sin(np.arange(x.size))))


def _names(path: Any) -> tuple[str, ...]:
    """Return a path as text, also for a list's indices, so that the weights are nested dicts as any model's are."""
    return tuple(str(entry.key) for entry in path if hasattr(entry, "key"))


def _weights(module: nnx.Module, name: str) -> Any:
    weights = {_names(path): x for path, x in jax.tree.leaves_with_path(nnx.state(module, nnx.Param))}
    if not weights:
        raise UserError(f"the model {name} has no nnx.Param, so there is nothing to train")
    for path, x in weights.items():
        if not jnp.issubdtype(dtype := jnp.result_type(x), jnp.floating):
            raise UserError(f"the weight {'.'.join(path)} of the model {name} must hold real floats, not {dtype}")
    return {"module": unflatten_dict({path: np.array(x, np.float32) for path, x in weights.items()})}
