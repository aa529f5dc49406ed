"""Give a task the tools and the environments that the options name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rlx.api.rewards import code_limits
from rlx.config import user_code
from rlx.config.schema import Values, flag, merged, parse
from rlx.errors import UserError
from rlx.tasks.builtin.tools import calculator, python_tool
from rlx.tasks.load import with_tool_rows
from rlx.tasks.options import TaskOptions
from rlx.tasks.task import Task
from rlx.tasks.tools import Tools
from rlx.training.method import Shared

TOOLS: dict[str, Any] = {"calculator": calculator, "python": python_tool}


def with_tools(task: Task, values: Values, shared: Shared | None = None) -> Task:
    """Return the task with `Tools` as its environment, if it or the options have any. The options' replace its own."""
    return (shared or Shared()).once(_with_tools, task, parse(TaskOptions, merged(task.defaults, values)))


def _with_tools(task: Task, options: TaskOptions) -> Task:
    has_tools = isinstance(task.environment, Tools)
    if options.tools is None and options.environment_factory is None and not has_tools:
        for name in ("max_tool_calling_iterations", "tool_timeout", "concurrent_tools"):
            if getattr(options, name) is not None:
                raise UserError(f"{flag(name)} needs --tools, --environment-factory or a task that has tools")
        return task
    if task.environment is not None and not has_tools:
        raise UserError("this task has an environment of its own, so it takes no tools: give another --task, or --data")
    functions = None if options.tools is None else [_find_tool(spec, options) for spec in options.tools]
    given = {"functions": functions, "environment_factory": _find_factory(options.environment_factory)}
    given |= {"timeout": options.tool_timeout, "is_concurrent": options.concurrent_tools}
    tools = dataclasses.replace(task.environment or Tools(), **merged(given))
    # As in TRL, an environment that scores itself needs no other reward, so a data file's default one is dropped.
    rewards = () if options.data and tools.reward else task.rewards
    return with_tool_rows(dataclasses.replace(task, environment=tools, rewards=rewards))


def _find_tool(spec: Any, options: TaskOptions) -> Any:
    if (tool := user_code.find(spec, "tool", TOOLS)) is not python_tool:
        return tool
    if not (options.run_code or options.run_code_unconfined):
        raise UserError("the tool python runs the model's programs, in a sandbox: allow it with --run-code")
    return python_tool(code_limits(options))


def _find_factory(spec: Any) -> Any:
    if isinstance(spec, Mapping):
        return {name: _find_factory(each) for name, each in spec.items()}
    return user_code.find(spec, "environment factory", {})
