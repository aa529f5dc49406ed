"""Make a Gymnasium environment from `gymnasium:ID`, or from a user's function that returns one."""

import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Json

from rlx.config import user_code
from rlx.config.schema import Size
from rlx.errors import UserError, blaming, first_line, require_extra

PREFIX = "gymnasium:"


def gymnasium_factory(spec: str) -> Callable[..., Any]:
    """Return a function that makes `gymnasium:ID` or `gymnasium:MODULE:ID`. Its keywords become options."""

    def make(
        env_kwargs: Annotated[
            dict[str, Any] | Json[dict[str, Any]] | None, 'Keywords for `gymnasium.make`, as JSON such as {"g": 3.7}.'
        ] = None,
        max_episode_steps: Annotated[Size | None, "The time limit. Default: the environment's own."] = None,
    ) -> Any:
        require_extra("gymnasium", "gymnasium", spec)
        import gymnasium

        module, _, name = spec.partition(":")[2].rpartition(":")
        if not name or (module and not user_code.module_in(spec)):
            raise UserError(f"give gymnasium:ID, gymnasium:MODULE:ID, or FILE.py:NAME for a file, and not {spec}")
        if module:
            user_code.import_module(module)
        with blaming(f"the environment {spec}"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")  # Published results are for a particular version.
            try:
                # The run's config.yaml must say which version it had, and `spec` refuses an id without one.
                found = gymnasium.spec(name)
                return gymnasium.make(found, max_episode_steps, disable_env_checker=True, **(env_kwargs or {}))
            except gymnasium.error.Error as error:
                hint = "" if "-v" in name else " An id needs its version, as in CartPole-v1"
                raise UserError(f"cannot make {spec}: {first_line(error)}{hint}") from error

    return make


def is_gymnasium(env: Any) -> bool:
    if (gymnasium := sys.modules.get("gymnasium")) and isinstance(env, gymnasium.vector.VectorEnv):
        raise UserError("give a function that makes one environment: rlx makes the vector of them itself")
    return gymnasium is not None and isinstance(env, gymnasium.Env)
