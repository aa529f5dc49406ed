"""Checks of a user's own recipe: its parts' kinds and needs, and the shapes of what they return.

The parts are only traced, so nothing is compiled. Where two of the run's sizes are equal, a part that mixes up their
axes would still return a shape that fits. So the parts are traced once more, at sizes that all differ.
"""

import contextlib
import itertools
import traceback
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rlx.errors import UserError, first_line, suggestion
from rlx.models.base import Prompts
from rlx.online.learner import OnlineLearner
from rlx.online.parts import NEEDS, Estimate, Estimator, Keep, LossTerm, Models, Shaping, Sizes
from rlx.online.recipe import Recipe
from rlx.online.step import as_arrays
from rlx.online.update import Estimated, loss_inputs
from rlx.rollout.rollout import Rollout
from rlx.tasks.tool_calls import FAULTS


def check_parts(recipe: Recipe) -> None:
    """Refuse a part of the wrong kind, with needs that the trainer cannot meet, or with a field that jit refuses."""
    if not all(isinstance(parts, tuple) for parts in (recipe.penalties, recipe.shaping)):
        raise UserError("a recipe's penalties and its shaping must each be a tuple of parts")
    places: list[tuple[str, type, Any]] = [
        ("keep", Keep, () if recipe.keep is None else (recipe.keep,)),
        ("shaping", Shaping, recipe.shaping),
        ("advantages", Estimator, (recipe.advantages,)),
        ("surrogate", LossTerm, (recipe.surrogate,)),
        ("penalties", LossTerm, recipe.penalties),
    ]
    for place, kind, parts in places:
        for part in parts:
            if not isinstance(part, kind):
                raise UserError(f"a recipe's {place} takes an instance of {kind.__name__}, not {part!r:.60}")
            _check_needs(part)
            for path, leaf in jax.tree.leaves_with_path(part):
                if not isinstance(leaf, int | float | np.number | np.bool_ | np.ndarray | jax.Array):
                    raise UserError(
                        f"{_name(part)}{jax.tree_util.keystr(path)} is {leaf!r:.40}, which is not a number: "
                        "declare the field with flax.struct.field(pytree_node=False)"
                    )


def _check_needs(part: Any) -> None:
    if isinstance(part.needs, str) or not isinstance(part.needs, Collection):
        raise UserError(f"{_name(part)}.needs must be a set such as {{'reference'}}, or a property that gives one")
    for need in part.needs:
        if need not in NEEDS:
            hint = suggestion(str(need), NEEDS)
            raise UserError(f"{_name(part)} needs {need!r}{hint}, and a part may need only: {', '.join(NEEDS)}")
        if isinstance(part, Keep) and need in ("reference", "teacher", "values"):
            raise UserError(f"{_name(part)} needs {need!r}, which is computed only after the groups are chosen")


class _Axes(NamedTuple):
    groups: tuple[int, ...]  # Of a rollout, and of a minibatch.
    group_size: tuple[int, ...]
    tokens: tuple[int, ...]
    rewards: tuple[int, ...]


def check_shapes(learner: OnlineLearner) -> None:
    """Refuse a part that raises when it is traced, or that returns something of the wrong shape."""
    decoding, groups = learner.settings[0].decoding, learner.prompts_per_step
    real = _Axes(
        (groups, groups // learner.step.updater.minibatches),
        (decoding.group_size,),
        (decoding.max_new_tokens,),
        (len(learner.step.grader.rewards.names),),
    )
    _trace(learner, real)
    # A part may be written for one size, such as pairs of completions. One of these keeps that size as it is.
    others, failures = dict.fromkeys(_all_different(real, order) for order in itertools.permutations(range(4))), []
    for axes in others:
        try:
            return None if axes == real else _trace(learner, axes)
        except UserError as error:
            failures.append(error)
    raise UserError(f"{failures[0]}. Those are trial sizes: two of this run's own are equal, which would hide that")


def _all_different(axes: _Axes, order: tuple[int, ...]) -> _Axes:
    """Multiply each axis in turn until it differs from those before it. A size of 1 cannot be mistaken, and stays."""
    taken, found = set[int](), list(axes)
    for index in order:
        multiples = (tuple(factor * size for size in axes[index]) for factor in itertools.count(1))
        found[index] = next(sizes for sizes in multiples if taken.isdisjoint(sizes))
        taken |= set(found[index]) - {1}
    return _Axes(*found)


def _trace(learner: OnlineLearner, axes: _Axes) -> None:
    """Call every part as a step does, with the numbers in it traced."""
    network = learner.step.updater.network

    def step(recipe: Recipe, weights: Any) -> None:
        rollout, model = _rollout(learner, axes), network.over(weights.base or None).bind(weights.params)
        if recipe.keep is not None:
            with _calling(recipe.keep, rollout):
                kept = recipe.keep(rollout)
                _require(kept, "flags", rollout, "B")
                _require_bool(kept, "flags")
        for need, field in (("reference", "ref_logprobs"), ("teacher", "teacher_logprobs"), ("values", "values")):
            rollout = rollout.replace(**{field: rollout.logprobs} if need in recipe.needs else {})
        for part in recipe.shaping:
            with _calling(part, rollout):
                rollout = _shaped(part, rollout)
        with _calling(recipe.advantages, rollout):
            models = Models(model, model if "reference" in recipe.needs else None)
            estimate = _estimate(recipe, rollout, models, Sizes(network.architecture.width, *axes.tokens))
        batch = Estimated(rollout, jnp.asarray(estimate.advantages), None, rollout.logprobs, dict(estimate.details))
        minibatch = jax.tree.map(lambda x: x[: axes.groups[1]], batch)
        for term in recipe.terms:
            with _calling(term, minibatch.rollout):
                _check_term(term, recipe, minibatch)

    jax.eval_shape(step, learner.settings[0].recipe, learner.weight_shapes)


def _rollout(learner: OnlineLearner, axes: _Axes) -> Rollout:
    """Make a scored rollout, as it is before any model has read it."""
    shape, grader = (axes.groups[0], *axes.group_size, *axes.tokens), learner.step.grader
    ids, mask, numbers = (jnp.zeros(shape, dtype) for dtype in (jnp.int32, bool, jnp.float32))

    def prompts(*rows: int) -> Prompts:
        return Prompts(*(jnp.zeros((*rows, max(learner.prompts.longest, 2)), dtype) for dtype in (jnp.int32, bool)))

    return Rollout(
        prompt_ids=ids[:, 0, 0],
        prompts=prompts(shape[0]),
        tokens=ids,
        mask=mask,
        logprobs=numbers,
        entropies=numbers,
        truncated=mask[..., 0],
        correct=mask[..., 0],
        rewards=jnp.zeros((*shape[:2], *axes.rewards)),
        total_reward=numbers[..., 0],
        reward_weights=jnp.zeros((shape[0], *axes.rewards)),
        step_rewards=None if grader.rewards.step_function is None else numbers,
        turns=None if grader.dialogue is None else ids,
        hindsight=prompts(*shape[:2]) if "hindsight" in learner.settings[0].recipe.needs else None,
        has_cut_turn=None if grader.dialogue is None else mask[..., 0],
        tool_calls=jnp.zeros((*shape[:2], 1 + len(FAULTS)), int)
        if grader.dialogue and grader.dialogue.has_tools
        else None,
        columns=None if learner.columns is None else dict.fromkeys(learner.columns, numbers[:, 0, 0]),
    )


def _shaped(part: Shaping, before: Rollout) -> Rollout:
    state = as_arrays(part.init())
    shaped = part(before, state)
    if not (isinstance(shaped, tuple) and len(shaped) == 3 and isinstance(shaped[0], Rollout)):
        raise UserError(f"must return Shaped(rollout), not a {_name(shaped)}")
    rollout, after, metrics = shaped
    fields = dict.fromkeys(("tokens", "mask", "logprobs", "entropies", "step_rewards", "token_rewards"), "BGT")
    fields |= dict.fromkeys(("ref_logprobs", "values", "turns"), "BGT")
    fields |= dict.fromkeys(("truncated", "correct", "total_reward"), "BG") | {"rewards": "BGK", "reward_weights": "BK"}
    for name, letters in fields.items():
        if getattr(rollout, name) is not None:
            _require(getattr(rollout, name), name, before.replace(rewards=rollout.rewards), letters)
    _require_bool(rollout.mask, "mask")
    _require_same_state(state, after)
    _require_each(metrics, "metric", before, "")
    return rollout


def _estimate(recipe: Recipe, rollout: Rollout, models: Models, sizes: Sizes) -> Estimate:
    state = as_arrays(recipe.advantages.init(sizes))
    estimate = recipe.advantages(rollout, state, models)
    if not isinstance(estimate, Estimate):
        raise UserError(f"must return Estimate(advantages), not a {_name(estimate)}")
    _require(estimate.advantages, "advantages", rollout, "BGT", "BG1")
    if recipe.critic is not None:
        _require(estimate.returns, "returns", rollout, "BGT", "BG1")
    _require_same_state(state, estimate.state)
    _require_each(estimate.metrics, "metric", rollout, "")
    _require_each(estimate.details, "detail", rollout, "BGT", "BG", "BG1", "BGK", "B")
    return estimate


def _check_term(term: LossTerm, recipe: Recipe, minibatch: Estimated) -> None:
    rollout, tokens = minibatch.rollout, loss_inputs(minibatch, jnp.int32(0), jax.random.PRNGKey(0))
    fitting = ("BGT", "BG1", "B11", "11T", "111", "T", "")  # Those that broadcast over the right axes.
    _require(term.weights(rollout, recipe.token_weights(rollout.mask)), "weights", rollout, *fitting)
    result = term(tokens._replace(entropy=rollout.entropies if "entropy" in recipe.needs else None))
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise UserError("must return a pair: each token's loss, and a dict of metrics")
    _require(result[0], "loss", rollout, *fitting)
    _require_each(result[1], "metric", rollout, *fitting)


def _require(value: Any, what: str, rollout: Rollout, *shapes: str) -> None:
    """Check that `value` has one of `shapes`, which have a letter for each axis. The message names the first two."""
    sizes = dict(zip("BGT", rollout.mask.shape, strict=True)) | {"1": 1}
    sizes["K"] = np.shape(rollout.rewards)[-1] if np.ndim(rollout.rewards) else 1
    if value is None or np.shape(value) not in [tuple(sizes[letter] for letter in shape) for shape in shapes]:
        wanted = " or ".join(f"[{', '.join(shape)}]" if shape else "a scalar" for shape in shapes[:2])
        found = "None" if value is None else f"of shape {list(np.shape(value))}"
        raise UserError(f"must give its {what} as {wanted}, not {found}")


def _require_each(values: Any, what: str, rollout: Rollout, *shapes: str) -> None:
    if not isinstance(values, Mapping):
        raise UserError(f"must give its {what}s as a dict, not a {_name(values)}")
    for name, value in values.items():
        _require(value, f"{what} {name}", rollout, *shapes)


def _require_bool(value: Any, what: str) -> None:
    if jnp.result_type(value) != np.bool_:
        raise UserError(f"must give its {what} as booleans, not {jnp.result_type(value)}")


def _require_same_state(first: Any, after: Any) -> None:
    """Check that a state keeps its shapes, since compiled loops carry it and a checkpoint is read into them."""
    before, now = (jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", as_arrays(x)) for x in (first, after))
    if before != now:
        raise UserError(f"must return a state like the one from its init, {before!s:.80}, not {now!s:.80}")


@contextlib.contextmanager
def _calling(part: Any, rollout: Rollout) -> Iterator[None]:
    """Name the part and the sizes in any error."""
    sizes = "B = {} prompts, G = {} completions and T = {} tokens".format(*rollout.mask.shape)
    try:
        yield
    except UserError as error:
        raise UserError(f"{_name(part)} {error}, with {sizes}") from None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((frame for frame in frames if frame.filename not in (__file__, contextlib.__file__)), frames[-1])
        is_about_none = "None" in str(error) or isinstance(error, AssertionError)
        hint = f". An input is None unless `needs` asks for it: {', '.join(NEEDS)}" if is_about_none else ""
        if isinstance(error, KeyError) and rollout.columns is not None:
            hint = f". The data's numeric columns are: {', '.join(rollout.columns) or 'none'}"
        raise UserError(
            f"{_name(part)} raised {type(error).__name__} at {frame.filename}:{frame.lineno}, with {sizes}: "
            f"{first_line(error).rstrip('.')}{hint}"
        ) from error


def _name(thing: Any) -> str:
    return "JAX array" if isinstance(thing, jax.Array) else type(thing).__name__
