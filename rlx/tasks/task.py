"""A task: prompts to train on, prompts held out, and how a completion is scored."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlx.data.rows import Row
from rlx.rewards.keywords import RewardFunction


@dataclasses.dataclass(frozen=True)
class Task:
    """The prompts to train and evaluate on, and the rewards that score their completions.

    A row is a dict with a `prompt` and any other columns that the rewards read. A prompt is text, or a list of chat
    messages such as `{"role": "user", "content": "..."}`.

    Attributes:
        train: The rows to train on.
        held_out: The validation rows, which a run is evaluated on and a sweep ranks its runs by. A dict gives several
            sets by name. Each is reported as `NAME/pass@1` and so on, and the first also gives the plain results.
        rewards: Functions that score a batch of N completions. Each takes the keywords that it needs, such as
            `prompts`, `completions` or a column's name, as lists of length N, and returns N numbers. The first says
            whether a completion is correct. With an environment, the default is its success and its return.
        demonstrate: `demonstrate(row, rng)` returns the text that the supervised warm start teaches for a row, or with
            an environment a list of actions, or a generator of them that is sent each observation. An action that calls
            a tool is a dict of its `name` and `arguments`. `rng` is a NumPy generator.
        defaults: Values of options that suit this task, which the user's own override. A name of the form
            `ALGORITHM:OPTION` applies only to that algorithm, and to recipes that extend it.
        test: Rows that nothing is chosen on, which only `--eval-split test` and a sweep's retest score.
        step_reward: A function for process supervision. It takes a reward's keywords, and returns N lists of
            `(end, reward)` pairs, where `end` counts the completion's characters up to the end of a step.
        environment: For several turns, a class or an object with `reset(row) -> prompt` and
            `step(action) -> (observation, reward, done)`. Each episode gets a new one, and rows need no `prompt`.
            Or it is `Tools`, for a model that acts by calling functions.
        count_answers: `count_answers(row)` returns how many right answers a row has, for `diversity/coverage`.
    """

    train: Sequence[Row]
    held_out: Sequence[Row] | Mapping[str, Sequence[Row]]
    rewards: Sequence[RewardFunction] = ()
    demonstrate: Callable[[Row, np.random.Generator], Any] | None = None
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    test: Sequence[Row] = ()
    step_reward: RewardFunction | None = None
    environment: Any = None
    count_answers: Callable[[Row], int] | None = None
