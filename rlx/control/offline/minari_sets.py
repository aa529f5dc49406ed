"""Minari's data sets, as `--data minari:ID`: their transitions, and the environment that they were recorded in."""

import re
from typing import Any

import numpy as np

from rlx.config.schema import Values
from rlx.control.gym.registry import PREFIX as GYMNASIUM_PREFIX
from rlx.control.spaces import ContinuousActions
from rlx.control.world import World
from rlx.errors import UserError, explaining, require_extra

PREFIX = "minari:"


def is_minari(data: Any) -> bool:
    return isinstance(data, str) and data.startswith(PREFIX)


def recorded_environment(data: str, env: Any) -> Values:
    """Return the options that make the data set's environment. If the user gives another `env`, there are none.

    They go into config.yaml, so the run outlives the data. The set's own entry point is code, and is never called.
    """
    dataset = _open(data)
    import gymnasium

    spec = dataset.storage.metadata.get("eval_env_spec")
    spec = gymnasium.envs.registration.EnvSpec.from_json(spec) if spec else dataset.env_spec
    if env is None:
        if spec is None or spec.additional_wrappers:
            cause = "had wrappers" if spec else "was not recorded"
            raise UserError(f"the environment of {data} {cause}: give --env FILE.py:NAME, a function that makes it")
        if getattr(gymnasium.registry.get(spec.id), "entry_point", None) != spec.entry_point:
            raise UserError(
                f"{data} is from {spec.id}, which Gymnasium does not have: "
                f"give --env gymnasium:MODULE:{spec.id}, with the module that registers it"
            )
    elif not (spec and isinstance(env, str) and env.startswith(GYMNASIUM_PREFIX) and env.endswith(f":{spec.id}")):
        return {}
    keywords = {name: x for name, x in spec.kwargs.items() if name != "render_mode"} or None
    return {"env": GYMNASIUM_PREFIX + spec.id, "env_kwargs": keywords, "max_episode_steps": spec.max_episode_steps}


def read_arrays(data: str, world: World) -> dict[str, np.ndarray]:
    """Return all the episodes end to end, under D4RL's keys."""
    dataset = _open(data)
    space = world.env.observation_space if world.is_gymnasium else dataset.observation_space

    def columns(episode: Any) -> dict[str, np.ndarray]:
        seen, is_last = (
            _flat(space, episode.observations, len(episode) + 1),
            np.arange(len(episode)) == len(episode) - 1,
        )
        moves = {"observations": seen[:-1], "next_observations": seen[1:], "rewards": episode.rewards}
        moves |= {"terminals": episode.terminations, "timeouts": episode.truncations | is_last}
        return moves | {"actions": np.asarray(episode.actions).reshape(len(episode), -1)}

    with explaining(f"{data} is damaged, or is not from this --env", Exception):
        episodes = [columns(episode) for episode in dataset.iterate_episodes() if len(episode)]
        arrays = {name: np.concatenate([each[name] for each in episodes]) for name in (episodes or [{}])[0]}
    if not arrays:
        raise UserError(f"{data} has no episodes")
    if isinstance(bounds := world.actions, ContinuousActions) and arrays["actions"].shape[1] == bounds.size:
        # The collector records what a policy chose, which a Gaussian one does not keep within the bounds.
        arrays["actions"] = arrays["actions"].clip(bounds.low.ravel(), bounds.high.ravel())
    return arrays


def _open(data: str) -> Any:
    require_extra("minari", "minari", data)
    import minari
    from minari.dataset.minari_storage import MinariStorage
    from minari.storage import get_dataset_path

    # A path could lead out of Minari's folder, to a set that came with someone else's run.
    if not re.fullmatch(r"\w[\w/-]*", name := data.removeprefix(PREFIX)):
        raise UserError(f"{data} is not the id of a data set, such as minari:mujoco/hopper/medium-v0")
    with explaining(f"cannot read {data}", ValueError, KeyError, ImportError, AssertionError, OSError):
        if not (folder := get_dataset_path(name) / "data").exists():
            raise UserError(f"it is not on this machine. Run `minari download {name}`, or set MINARI_DATASETS_PATH")
        if {"observation_space", "action_space"} - MinariStorage.read_raw_metadata(folder).keys():
            raise UserError("it does not record its spaces, and Minari would run the set's own code to find them")
        return minari.load_dataset(name, download=False)


def _flat(space: Any, observations: Any, count: int) -> np.ndarray:
    """Flatten an episode's observations as those of the environment are."""
    from gymnasium import spaces, vector

    if isinstance(space, spaces.Box):
        return np.asarray(observations).reshape(count, -1)
    rows = vector.utils.iterate(vector.utils.batch_space(space, 1), observations)
    return np.stack([spaces.flatten(space, row) for row in rows])
