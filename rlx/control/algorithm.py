"""The base class of control algorithms."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax

from rlx.config.schema import flag
from rlx.config.tunable import Tunable
from rlx.control.collection import play_episodes
from rlx.control.world import World
from rlx.errors import UserError

State = dict[str, Any]  # All that changes, with the weights under "params".
Metrics = dict[str, Any]  # Scalars.

GYMNASIUM = "gymnasium"


class GivenData(NamedTuple):
    """The contents of a user's data file."""

    arrays: Any
    facts: dict[str, Any]  # Its "rows" and its "hash", for summary.json.


class Algorithm(Tunable):
    """A control algorithm. Subclass it, set `default_env` and `default_steps`, and write `init`, `step` and `act`.

    A subclass becomes a frozen dataclass, and its fields become options. A field of type `float` is a traced value in
    a compiled method, so Python cannot branch on it there. The methods that take a random `key` are pure functions for
    one run: rlx compiles them, maps them over seeds and saves the state.
    """

    default_env: ClassVar[str]
    """The name of the environment that is used without `--env`."""
    default_steps: ClassVar[int]
    """The steps of training without `--steps`."""
    suited_to: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Other defaults by the environment's name, such as `{"point": {"gamma": 0.9, "steps": 50}}`. Those under
    "gymnasium" are for any of Gymnasium's environments."""
    takes_continuous_actions: ClassVar[bool] = False
    """Whether the algorithm can act in a `Box` of real numbers. If not, such an environment is refused."""
    takes_gymnasium: ClassVar[bool] = True
    """Whether the algorithm can act in Gymnasium's environments, of which it sees nothing but their steps."""

    def check(self, world: World) -> None:
        """Raise a UserError if the options do not fit each other or the environment."""

    def refuse_changes(self, names: Sequence[str], where: str) -> None:
        """Raise a UserError if one of these options is not at its default, as it has no effect `where` it is used."""
        for name in names:
            defaults = [getattr(type(self), name), *(x[name] for x in self.suited_to.values() if name in x)]
            if getattr(self, name) not in defaults:
                raise UserError(f"{flag(name)} has no effect {where}")

    def read_data(self, world: World) -> GivenData | None:
        """Read a user's file on the host. `fixed_data` receives its arrays as `world.data`."""
        return None

    def fixed_data(self, world: World, key: jax.Array) -> Any:
        """Return arrays that never change, such as a data set. They are saved once, and become `world.data`."""
        return world.data

    def init(self, world: World, key: jax.Array) -> State:
        """Return the first state: a dict of all that training changes, with the weights under "params"."""
        raise NotImplementedError

    def step(self, world: World, state: State, key: jax.Array) -> tuple[State, Metrics]:
        """Take one step of training, and return the state's changed entries and a dict of scalar metrics.

        `state["step"]` counts the steps so far, and rlx also keeps `state["key"]`. Shapes and dtypes must stay the
        same. The metrics must include "loss", and NaN stands for a metric that was not measured in this step.
        """
        raise NotImplementedError

    def act(self, world: World, state: State, observation: jax.Array, key: jax.Array) -> jax.Array:
        """Choose the action for one flat observation `[world.observation_size]` in an evaluation.

        A discrete action is a scalar index below `world.action_size`, and a continuous one is `[world.action_size]`.
        """
        raise NotImplementedError

    def evaluate(self, world: World, state: State, key: jax.Array, episodes: int) -> dict[str, jax.Array]:
        """Play whole episodes with `act`, and return their "return", "episode_length" and any "success".

        An override may add results. One of shape `[episodes]` is reported as its mean and standard error.
        """
        return play_episodes(world, lambda *inputs: self.act(world, state, *inputs), key, episodes)
