"""Functions that a model may call, and environments whose methods it may call, as TRL has them."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx.config.schema import function_name
from rlx.data.formats.rows import repeated
from rlx.data.held_out import text_key
from rlx.data.rows import PROBLEM, Row, row_location, with_values
from rlx.errors import UserError
from rlx.io.console import warn
from rlx.parallel.signals import wait_for
from rlx.parallel.threads import Worker
from rlx.rewards.keywords import RewardFunction
from rlx.tasks.environment import Action, Episode, Turn, naming
from rlx.tasks.tool_calls import Call, Result, as_text, finish, refused_call, start, start_call
from rlx.tasks.tool_format import tool_schema

_UNREADABLE = "The call cannot be read. It must be JSON with the tool's name and an object of arguments."


class _Slot(NamedTuple):
    """An environment, and the one thread that makes and calls it: a database connection, say, serves no other."""

    instance: Any
    worker: Worker | None


@dataclasses.dataclass(frozen=True, eq=False)
class Tools:
    """What a model may call during an episode. Give it to a `Task` as its `environment`.

    An episode ends with the first turn that calls nothing. A call that goes wrong gets an error as its result.

    Attributes:
        functions: Plain or async functions, each with type hints and a Google-style docstring.
        environment_factory: A class, or a function that returns an object, of which each episode has its own.
            `reset(**row)` starts an episode and may return text for the end of the prompt. `get_reward()`, if it
            exists, is a reward. Every other public method is a tool. With a dict of factories, a row's `environment`
            column names its own.
        timeout: The seconds that the calls of one turn may take.
        is_concurrent: False makes the calls one after another in the main thread, where only async ones time out.
    """

    functions: Sequence[Callable[..., Any]] = ()
    environment_factory: Any = None
    timeout: float = 30
    is_concurrent: bool = True
    _slots: dict[tuple[str | None, int], _Slot] = dataclasses.field(default_factory=dict, init=False, repr=False)
    _workers: dict[int, Worker | None] = dataclasses.field(default_factory=dict, init=False, repr=False)  # By `id`.
    _episodes: dict[int, Episode] = dataclasses.field(default_factory=dict, init=False, repr=False)  # The latest.
    _shown: set[Any] = dataclasses.field(default_factory=set, init=False, repr=False)

    def with_schemas(self, row: Row) -> Row:
        """Return the row with the `tools` that its chat template will show."""
        return with_values(row, tools=self._schemas[self._kind(row)])

    @property
    def names(self) -> list[str]:
        return sorted({schema["function"]["name"] for each in self._schemas.values() for schema in each})

    @property
    def code(self) -> tuple[Any, ...]:
        """All of the user's code that an episode runs."""
        methods = (method for each in self._classes.values() for method in _methods(each).values())
        constants = (pair for each in self._classes.values() for pair in vars(each).items() if pair[0].isupper())
        return (*self.functions, *self._factories.values(), *methods, *constants)

    @functools.cached_property
    def reward(self) -> RewardFunction | None:
        """The environments' `get_reward` as a reward function, which is named after their class if that is one."""
        scoring = {each.__name__ for each in self._classes.values() if hasattr(each, "get_reward")}

        def get_reward(environments: list[Any], **_: Any) -> list[Any]:
            calls = [start(self._workers[id(x)], getattr(x, "get_reward", lambda: None)) for x in environments]
            # After a hang an environment may be in any state, and is in another thread. A failure leaves it unscored.
            has_hung = [getattr(self._workers[id(x)], "was_interrupted", False) for x in environments]
            return [
                None if hung and call.exception() else call.result() for call, hung in zip(calls, has_hung, strict=True)
            ]

        get_reward.__name__ = min(scoring) if len(scoring) == 1 else "get_reward"
        get_reward.is_from_environment = True  # type: ignore[attr-defined]
        return get_reward if scoring else None

    def reset(self, episodes: Sequence[Episode], seeds: Sequence[str]) -> list[Any]:
        """Give each episode an environment, and return its messages. Instances serve again, being slow to make.

        Python's and NumPy's global generators are seeded for each `reset`, so that episodes with one seed get one
        problem, and a resumed run gets the problems of the unbroken one.
        """
        if self.environment_factory is None:
            return [_messages(episode.row) for episode in episodes]
        prompts, free = [], {kind: self._free_slots(kind) for kind in self._factories}
        with _keeping_random_state():
            for episode, seed in zip(episodes, seeds, strict=True):
                slot = next(free[self._kind(episode.row)])
                self._episodes[id(slot.instance)] = episode
                random.seed(seed)
                np.random.seed(text_key(seed) % 2**32)
                prompts.append(self._first_prompt(slot, episode.row))
                episode.environment = slot.instance
        return prompts

    def step(self, episodes: Sequence[Episode], actions: Sequence[Action]) -> list[Turn | None]:
        """Make the calls of every episode at once, and return each one's turn with the results."""
        started = wait_for("the tools", lambda: list(map(self._start_calls, episodes, actions)))
        finished = iter(finish([call for calls in started for call in calls], self.timeout))
        turns: list[Turn | None] = []
        for action, calls in zip(actions, started, strict=True):
            results = [self._noted(call.name, next(finished)) for call in calls]
            replies = [{"role": "tool", "name": c.name, "content": x.text} for c, x in zip(calls, results, strict=True)]
            observation, faults = "\n".join(x.text for x in results), [x.fault for x in results]
            turns.append(Turn(action.text, observation, 0.0, not calls, [action.message, *replies], faults))
        return turns

    def _start_calls(self, episode: Episode, action: Action) -> list[Call]:
        if action.is_last or not action.is_whole:  # The model could not read the results.
            return []
        if action.is_malformed:
            return [refused_call("unknown", "malformed", _UNREADABLE)]
        return [self._start_call(episode, **call["function"]) for call in action.message.get("tool_calls", ())]

    def _start_call(self, episode: Episode, name: str, arguments: dict[str, Any]) -> Call:
        validators = self._validators[self._kind(episode.row)]
        if name not in validators:
            return refused_call("unknown", "unknown", f"There is no tool {name!r:.60}.")
        if functions := [function for function in self.functions if function_name(function) == name]:
            function, worker = functions[0], self._new_worker()
        else:  # An environment's methods share its state, so they take turns in its thread.
            function, worker = getattr(episode.environment, name), self._workers[id(episode.environment)]
        return start_call(name, function, arguments, validators[name], worker, self.timeout)

    def _noted(self, name: str, result: Result) -> Result:
        """Show a tool's first error of each type, which may be a fault in the tool and not in the call."""
        if result.error is not None and (name, type(result.error)) not in self._shown:
            self._shown.add((name, type(result.error)))
            hint = " Calls run in threads, unless you give --no-concurrent-tools" if "thread" in result.text else ""
            warn(f"the tool {name} raised {type(result.error).__name__}, so the model reads {result.text:.200}{hint}")
        return result

    def _first_prompt(self, slot: _Slot, row: Row) -> Any:
        ours = ("tools", PROBLEM, *(["environment"] if isinstance(self.environment_factory, Mapping) else []))
        columns = copy.deepcopy({name: value for name, value in row.items() if name not in ours})
        reset = functools.partial(slot.instance.reset, **columns)
        with naming("reset", row):
            added = wait_for(f"{type(slot.instance).__name__}.reset", lambda: start(slot.worker, reset).result())
        *earlier, last = _messages(row)
        return [*earlier, {**last, "content": last["content"] + ("" if added is None else as_text(added))}]

    def _free_slots(self, kind: str | None) -> Iterator[_Slot]:
        """Yield the environments that no episode still needs. With staleness, two rollouts are played at once."""
        for number in itertools.count():
            slot = self._slots.get((kind, number))
            if not (slot and getattr(self._episodes.get(id(slot.instance)), "awaits_score", False)):
                yield self._slot(kind, number)

    def _slot(self, kind: str | None, number: int) -> _Slot:
        """Return the environment of that number. One in which a call hung may be in any state, and is replaced."""
        slot = self._slots.get((kind, number))
        if slot is None or (slot.worker and slot.worker.was_interrupted):
            worker = self._new_worker()
            with naming("factory", None):
                instance = wait_for("a new environment", lambda: start(worker, self._factories[kind]).result())
            self._slots[kind, number], self._workers[id(instance)] = _Slot(instance, worker), worker
        return self._slots[kind, number]

    def _new_worker(self) -> Worker | None:
        return Worker() if self.is_concurrent else None

    def _kind(self, row: Row) -> str | None:
        if not isinstance(self.environment_factory, Mapping):
            return None
        if (kind := row.get("environment")) not in list(self._factories):
            choices = ", ".join(map(str, self._factories))
            raise UserError(f"{row_location(row)} needs a column 'environment' with one of: {choices}")
        return kind

    @functools.cached_property
    def _factories(self) -> dict[str | None, Any]:
        given = self.environment_factory
        return dict(given) if isinstance(given, Mapping) else {} if given is None else {None: given}

    @functools.cached_property
    def _classes(self) -> dict[str | None, type]:
        classes = {}
        for kind, factory in self._factories.items():
            if not callable(factory):
                raise UserError(f"an environment factory is a class or a function, and not {factory!r:.60}")
            classes[kind] = factory if isinstance(factory, type) else type(self._slot(kind, 0).instance)
            if not callable(getattr(classes[kind], "reset", None)):
                raise UserError(f"the environment {classes[kind].__name__} needs a method reset(self, **row)")
        return classes

    @functools.cached_property
    def _schemas(self) -> dict[str | None, list[dict[str, Any]]]:
        found = {}
        for kind, each in (self._classes or {None: object}).items():
            methods = [(name, method) for name, method in _methods(each).items() if _is_tool(name)]
            tools = [*((function_name(function), function) for function in self.functions), *methods]
            found[kind] = [tool_schema(name, function) for name, function in tools]
            for name in repeated(name for name, _ in tools):
                raise UserError(f"two tools are called {name}, and each needs a name of its own")
        return found

    @functools.cached_property
    def _validators(self) -> dict[str | None, dict[str, Any]]:
        from jsonschema import Draft202012Validator

        tools = {kind: [schema["function"] for schema in each] for kind, each in self._schemas.items()}
        return {k: {x["name"]: Draft202012Validator(x["parameters"]) for x in each} for k, each in tools.items()}


def _messages(row: Row) -> Any:
    return [{"role": "user", "content": row["prompt"]}] if isinstance(row["prompt"], str) else row["prompt"]


def _methods(kind: type) -> dict[str, Any]:
    return dict(inspect.getmembers(kind, inspect.isfunction))


def _is_tool(name: str) -> bool:
    return not name.startswith("_") and name not in ("reset", "get_reward")


@contextlib.contextmanager
def _keeping_random_state() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
