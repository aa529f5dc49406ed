"""A trained control run, opened again: `rlx.load(RUN).evaluate()` and `rlx.collect`."""

import functools
import os
from typing import Any

import jax
import numpy as np
from etils import epath
from pydantic import Field

from rlx.api import layers
from rlx.api.catalog import ALGORITHMS
from rlx.api.eval_table import check_table, write_table
from rlx.api.setup import set_up
from rlx.config import user_code
from rlx.config.code_hash import is_unchanged
from rlx.config.schema import Count, Options, Size, Text, Values, flag, merged, parse, require_known
from rlx.control.algorithm import Algorithm, State
from rlx.control.catalog import ENVIRONMENTS
from rlx.control.gym.video import film
from rlx.control.learner import ControlLearner
from rlx.control.offline.base import Offline
from rlx.control.offline.datasets import mean_return, partly_random
from rlx.control.offline.files import as_npz
from rlx.errors import UserError, explaining
from rlx.io import storage
from rlx.io.console import Display
from rlx.parallel import devices, hosts
from rlx.parallel.memory import explaining_out_of_memory
from rlx.runs.record import as_reported
from rlx.runs.saved import SavedRun, find_run
from rlx.training.method import Shared

_OBJECTS = {"algorithm": ALGORITHMS, "env": ENVIRONMENTS}
_IN_PLAYING = "ask for fewer --episodes"


class ControlEvalOptions(Options):
    episodes: Size | None = None
    """The episodes to play. Default: the run's --eval-episodes."""
    seed: Count | None = None
    """The seed of the episodes. Default: the run's, which repeats its own evaluation."""
    video: Text | None = None
    """A new .gif file, for a film of one more episode in a Gymnasium environment."""


class CollectOptions(Options):
    episodes: Size = 100
    """The episodes to play."""
    seed: Count = 0
    """The seed of the episodes."""
    random_share: float = Field(0.0, ge=0, le=1)
    """The share of the episodes that is played with random actions, and not by the run's policy."""


class ControlRun:
    """A control run from `rlx.load`. An `algorithm` or `env` that it was given as an object must be passed again."""

    def __init__(self, run: SavedRun, checkpoint: int | str | None) -> None:
        devices.use_compilation_cache()
        self._run, self.step = run, run.step(checkpoint)

    def evaluate(self, *, out: epath.PathLike | None = None, quiet: bool = False, **options: Any) -> dict[str, Any]:
        """Play the policy, and return summary.json's results. The options are `episodes`, `seed` and `video`.

        `out` is a new JSONL file, which gets a line for each episode.
        """
        check_table(out)
        given = merged(options)
        for name in given.keys() - {*ControlEvalOptions.model_fields, *_OBJECTS}:
            raise UserError(f"{flag(name)} is not for a control run, which takes --episodes, --seed and --video")
        parsed = parse(ControlEvalOptions, given)
        learner, frozen, state = self._restored(given, Display(quiet), parsed.episodes)
        state |= {} if parsed.seed is None else {"key": np.asarray(jax.random.PRNGKey(parsed.seed))}
        if parsed.video:
            _write_video(storage.locate(parsed.video), learner, frozen, state, Display(quiet))
        inputs, count = devices.stack_members([(learner.algorithms[0], frozen, state)]), learner.program.episodes
        with explaining_out_of_memory(_IN_PLAYING):
            results = devices.member(learner.program.evaluate(*inputs), 0)
        if out is not None:
            if not (columns := {name: x for name, x in results.items() if x.shape == (count,)}):
                raise UserError("--out has nothing to list: this algorithm gives no result for each episode")
            write_table(out, [{"episode": n} | {name: x[n] for name, x in columns.items()} for n in range(count)])
        return {"step": self.step} | as_reported(learner.summarize(results))

    def sample(self, *_: Any, **__: Any) -> None:
        self._run.require_language_model()

    def _restored(self, given: Values, display: Display, episodes: int | None = None) -> Any:
        """Return the run's ControlLearner, its frozen tree and its state."""
        values = dict(self._run.options)
        for name in given.keys() & _OBJECTS.keys():
            if not user_code.is_same(user_code.recorded(given[name], _OBJECTS[name]), values[name]):
                raise UserError(f"the run's {name} is {values[name]}, and its weights fit no other")
            values[name] = given[name]
        found = user_code.find(values["algorithm"], "algorithm", ALGORITHMS)
        needs_data = not issubclass(found if isinstance(found, type) else type(found), Offline)
        values = layers.override(values | ({} if needs_data else {"data": None}), {"eval_episodes": episodes})
        setup = set_up(values["algorithm"], values, None, display, Shared())
        for name, before in self._run.summary["user_code"].items():
            if not is_unchanged(setup.facts["user_code"].get(name), before):
                display.warn(f"the code of the {name} has changed since the run")
        frozen, state = setup.learner.shapes()
        return setup.learner, *self._run.checkpoints.restore(self.step, frozen if needs_data else {}, state)


def _write_video(path: epath.Path, learner: ControlLearner, frozen: Any, state: State, display: Display) -> None:
    world = learner.program.world
    if not world.is_gymnasium:
        raise UserError("--video needs a run in one of Gymnasium's environments, since only those can be drawn")
    if path.suffix != ".gif":
        raise UserError(f"--video must be a file whose name ends in .gif, not {path}")
    if storage.exists(path):
        raise UserError(f"{path} already exists: give a new --video")

    def act(frozen: Any, state: State, observation: jax.Array, time: jax.Array) -> jax.Array:
        key = jax.random.fold_in(state["key"], time)
        return world.actions.to_env(learner.algorithms[0].act(world.replace(**frozen), state, observation, key))

    with world.running():
        policy = functools.partial(jax.jit(act), *jax.device_put((frozen, state)))
        content, earned = film(world.env, policy, seed=int(state["key"][-1]))
    with explaining(f"cannot write {path}", OSError):
        hosts.on_writer(lambda: storage.write(path, content))
    display.note(f"{path} shows an episode with a return of {earned:.4g}")


def collect(
    run: epath.PathLike,
    out: epath.PathLike,
    *,
    checkpoint: int | str | None = None,
    quiet: bool = False,
    **options: Any,
) -> epath.Path:
    """Play a control run's policy as an evaluation does, and write the transitions to `out`, a new .npz file.

    The file has D4RL's keys, and is what `--data` of `bc`, `iql` and the other offline methods reads. `options` are
    `episodes`, `seed` and `random_share`, and any `algorithm` or `env` that was passed to the run as an object.
    """
    run, path, display = os.fspath(run), storage.locate(out), Display(quiet)
    given = merged(options)
    require_known({name: x for name, x in given.items() if name not in _OBJECTS}, CollectOptions)
    parsed = parse(CollectOptions, given)
    if not ((saved := find_run(run)) and saved.is_control):
        raise UserError(f"{run} is not the folder of a control run, such as dqn's. Of a sweep, give one of its runs")
    if storage.exists(path):
        raise UserError(f"{path} already exists: give a new file")
    learner: ControlLearner
    learner, frozen, state = (opened := ControlRun(saved, checkpoint))._restored(given, display)

    def play(algorithm: Algorithm, frozen: Any, state: State, key: jax.Array) -> Any:
        world = learner.program.world.replace(**frozen)
        act = functools.partial(algorithm.act, world, state)
        return partly_random(world, act, parsed.random_share, parsed.episodes, key)

    inputs = devices.stack_members([(learner.algorithms[0], frozen, state, jax.random.PRNGKey(parsed.seed))])
    try:
        with explaining_out_of_memory(_IN_PLAYING):
            data = devices.member(learner.program.compile(play)(*inputs), 0)
    except NotImplementedError:
        raise UserError(f"the algorithm of {run} has no `act` method, so it cannot play") from None
    with explaining(f"cannot write {path}", OSError):
        storage.write(path, as_npz(data, learner.program.world))
    display.note(
        f"{data.added} transitions in {parsed.episodes} episodes by the weights of step {opened.step}, "
        f"with a mean return of {mean_return(data):.4g}"
    )
    return path
