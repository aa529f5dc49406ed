"""Transitions in an .npz file, under D4RL's keys or their usual other names."""

import hashlib
import io
import math
import zipfile
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from rlx.control.algorithm import GivenData
from rlx.control.collection import Replay
from rlx.control.offline import minari_sets
from rlx.control.spaces import DiscreteActions, describe_range
from rlx.control.world import Transition, World
from rlx.errors import UserError, explaining, suggestion
from rlx.io import storage

_NEXT = "next_observations"
# Each column's keys, of which the first that a file has is read. D4RL's come first.
_KEYS = {
    "observations": ("observations", "observation", "obs", "states", "state"),
    "actions": ("actions", "action", "acts", "act"),
    "rewards": ("rewards", "reward", "rews", "rew"),
    "terminals": ("terminals", "terminal", "terminations", "terminated", "terminateds"),
    "timeouts": ("timeouts", "timeout", "truncations", "truncated", "truncateds"),
    "dones": ("dones", "done"),  # Either of the two above.
    _NEXT: (_NEXT, "next_observation", "next_obs", "next_states", "next_state"),
}
_REQUIRED = ("observations", "actions", "rewards", "terminals")
_FLAGS = ("terminals", "timeouts", "dones")
_ROUNDING = 1e-4
_OTHER_ENV = "Name the environment that the data came from with --env, which is needed to evaluate the policy"


class _Fault(UserError):
    """A problem with a file. Its message is printed after the file's name."""


def read_transitions(path: str, world: World, in_order_for: str | None = None) -> GivenData:
    """Read and check a file or minari:ID. `in_order_for` names an option that needs to know where episodes end."""
    with explaining(path, _Fault):
        arrays = _minari_arrays(path, world) if minari_sets.is_minari(path) else _arrays(path)
        rows = _in_episodes(_checked(*arrays, world), world.horizon, in_order_for)
    digest = hashlib.sha256()
    for column in rows:
        digest.update(np.ascontiguousarray(column).data)
    count = len(rows.reward)
    return GivenData(Replay(rows, np.int32(count)), {"rows": count, "hash": digest.hexdigest()})  # type: ignore[arg-type]


def as_npz(data: Replay, world: World) -> bytes:
    rows = jax.tree.map(lambda x: np.asarray(x)[: int(data.added)], data.rows)
    file = io.BytesIO()
    np.savez_compressed(
        file,
        observations=rows.observation,
        actions=world.actions.to_env(rows.action) if world.is_discrete else rows.action,
        rewards=rows.reward,
        terminals=rows.terminated,
        timeouts=rows.truncated & ~rows.terminated,
        next_observations=rows.next_observation,
    )
    return file.getvalue()


def _arrays(path: str) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return each column's array, and its key in the file. Other keys are never opened, so they may hold anything."""
    with explaining("cannot read it", OSError, failure=_Fault):
        content = storage.read(storage.locate(path))
    if not content.startswith(b"PK"):
        raise _Fault(f"not an .npz file. Write one with numpy.savez, with the keys {', '.join(_REQUIRED)}")
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            keys = _find_keys(archive.files)
            return {column: _numbers(archive, key) for column, key in keys.items()}, keys
    except (_Fault, MemoryError):
        raise
    except Exception as error:  # zipfile, zlib and NumPy each have errors of their own.
        cause = "it is cut short, or is not one" if isinstance(error, zipfile.BadZipFile) else str(error)[:100]
        raise _Fault(f"a damaged .npz file: {cause}") from error


def _minari_arrays(data: str, world: World) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    arrays = minari_sets.read_arrays(data, world)
    return {column: _numbers(arrays, column) for column in arrays}, {column: column for column in arrays}


def _find_keys(present: Sequence[str]) -> dict[str, str]:
    keys = {column: found[0] for column, names in _KEYS.items() if (found := [x for x in names if x in present])}
    for column in _REQUIRED:
        if column not in keys and not (column == "terminals" and "dones" in keys):
            close = suggestion(column, [x for x in present if x not in keys.values()]).replace("did you mean", "is it")
            raise _Fault(f"the key `{column}` is missing{close}. It has: {', '.join(present):.200}")
    if "terminals" in keys and "timeouts" in keys:
        keys.pop("dones", None)
    return keys


def _numbers(archive: Mapping[str, np.ndarray], key: str) -> np.ndarray:
    try:
        array = np.asarray(archive[key])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise _Fault(f"`{key}` holds pickled objects, which are not loaded: save one array of numbers") from None
    if array.dtype.kind not in "biuf":
        raise _Fault(f"`{key}` should hold real numbers, not {array.dtype}")
    if not array.ndim or not array.size:
        raise _Fault(f"`{key}` should have a row for each transition, and has the shape {array.shape}")
    with np.errstate(over="ignore"):
        numbers = array.astype(np.float32)
    _require(key, array, np.isfinite(numbers), "values must be finite in float32")
    return numbers


def _checked(arrays: dict[str, np.ndarray], keys: dict[str, str], world: World) -> dict[str, np.ndarray]:
    """Check the columns against the environment, and give them the shapes and dtypes of a Transition's fields."""
    arrays = _split_final_observations(arrays)
    count, seen, space = len(arrays["observations"]), (world.observation_size,), world.actions
    shapes = {"observations": seen, _NEXT: seen, "actions": (space.low.size,) if space.low.ndim else ()}
    for column, array in arrays.items():
        if len(array) != count:
            raise _Fault(f"`{keys[column]}` has the shape {array.shape}, and `{keys['observations']}` has {count} rows")
    for column, array in arrays.items():
        if array[0].size != math.prod(wanted := shapes.get(column, ())):
            cause = f"`{keys[column]}` has the shape {array.shape}, not {(count, *wanted)}"
            blames_env = column in ("observations", "actions")
            raise _Fault(f"{cause}: the environment has {world.describe()}. {_OTHER_ENV}" if blames_env else cause)
    arrays = {column: array.reshape(count, *shapes.get(column, ())) for column, array in arrays.items()}
    for column in _FLAGS:
        if column in arrays:
            _require(keys[column], arrays[column], np.isin(arrays[column], (0, 1)), "a flag is 0 or 1")
            arrays[column] = arrays[column].astype(bool)
    actions = arrays["actions"].reshape(count, -1)
    if isinstance(space, DiscreteActions):
        is_right, actions = space.allows(actions), space.to_index(actions)
        rule = f"the environment's actions are the whole numbers {describe_range(space)}. {_OTHER_ENV}"
    else:
        is_right = (space.low.ravel() - _ROUNDING <= actions) & (actions <= space.high.ravel() + _ROUNDING)
        rule = f"the environment's actions run {describe_range(space)}. Clip them, or check --env"
    _require(keys["actions"], arrays["actions"], is_right.reshape(arrays["actions"].shape), rule)
    return arrays | {"actions": actions}


def _split_final_observations(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Read Minari's layout, in which an episode of T steps has T + 1 observations. Leave any other as it is."""
    observations, count = arrays["observations"], len(arrays["actions"])
    flags = [arrays[column].ravel() for column in _FLAGS if column in arrays]
    if _NEXT in arrays or any(len(flag) != count for flag in flags):
        return arrays
    earlier_episodes = np.cumsum(np.r_[0, np.any(flags, axis=0)[:-1]])
    rows = np.arange(count) + earlier_episodes
    if len(observations) != rows[-1] + 2:
        return arrays
    return arrays | {"observations": observations[rows], _NEXT: observations[rows + 1]}


def _endings(arrays: dict[str, np.ndarray], apart: np.ndarray, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the rows that end an episode, and those that are cut. Without `timeouts`, the time limit tells."""
    never = np.zeros(len(apart), bool)
    terminals, timeouts, dones = (arrays.get(column, never) for column in _FLAGS)
    if "timeouts" not in arrays:
        rows = np.arange(len(apart))
        starts = np.maximum.accumulate(np.where(np.roll(terminals | dones | apart, 1), rows, 0))
        timeouts = (rows - starts + 1) % horizon == 0
    return terminals if "terminals" in arrays else dones & ~timeouts, timeouts | dones


def _in_episodes(arrays: dict[str, np.ndarray], horizon: int, in_order_for: str | None) -> Transition:
    observations, actions, rewards = (arrays[column] for column in ("observations", "actions", "rewards"))
    following = np.roll(observations, -1, axis=0)
    # Rows that do not join up, as in a shuffled file, belong to different episodes whatever their flags say.
    apart = ~np.isclose(arrays.get(_NEXT, following), following, rtol=_ROUNDING, atol=_ROUNDING).all(-1)
    terminated, cut = _endings(arrays, apart, horizon)
    cut[-1] = True  # Where the recording stopped.
    if _NEXT in arrays:
        apart &= ~cut & ~terminated
        if in_order_for and apart.any():
            raise _Fault(f"row {apart.argmax()} does not lead to the next, and {in_order_for} needs episodes in order")
        cut |= apart
        columns = [observations, actions, rewards, arrays[_NEXT], terminated, cut & ~terminated]
    else:
        # Nothing tells where a step that was cut led, so it is left out, and the cut moves to the step before it.
        known = terminated | ~cut
        next_value = np.where(terminated[:, None], observations, following)
        truncated = np.roll(~known, -1) & ~terminated
        columns = [x[known] for x in (observations, actions, rewards, next_value, terminated, truncated)]
        if not known.any():
            raise _Fault(f"every row is cut off by a time limit, so `{_NEXT}` is needed")
    return Transition._make(columns)


def _require(key: str, array: np.ndarray, is_right: np.ndarray, rule: str) -> None:
    if not is_right.all():
        place = np.unravel_index(is_right.argmin(), is_right.shape)
        raise _Fault(f"`{key}[{', '.join(map(str, place))}]` is {array[place]:g}, and {rule}")
