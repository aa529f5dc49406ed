"""The options that give a task tools."""

from typing import Annotated, Any

from pydantic import PositiveFloat

from rlx.config.schema import MAY_CHANGE, Count, Follows, OneOrMore, Options
from rlx.data.sources import DataOptions
from rlx.rewards.options import CodeOptions


class ToolOptions(Options):
    tools: Annotated[list[Any] | None, OneOrMore, Follows("task")] = None
    """Functions that the model may call: calculator, python, or FILE.py:FUNC with type hints and a docstring."""
    environment_factory: Annotated[Any, Follows("task")] = None
    """FILE.py:CLASS of an environment as TRL has them, whose methods are tools. It needs no --data."""
    max_tool_calling_iterations: Annotated[Count | None, Follows("task")] = None
    """The most turns whose calls are made. One more turn follows them. Default: no limit but --max-new-tokens."""
    tool_timeout: Annotated[PositiveFloat | None, Follows("task"), MAY_CHANGE] = None
    """The seconds that the calls of one turn may take. The result of a late call is an error. Default: 30."""
    concurrent_tools: Annotated[bool | None, Follows("task"), MAY_CHANGE] = None
    """Make a batch's calls at once, in threads, as by default. In turn, only async calls have a time limit."""


class TaskOptions(ToolOptions, CodeOptions, DataOptions):
    """All the options that a task's rows and tools depend on."""
