"""Plain warnings of options that do nothing, and of a run that is going wrong, each with what to try."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from rlx.config.schema import Idle, Options, Values, flag
from rlx.online.recipe import Recipe
from rlx.rollout.problem import ModelInputs
from rlx.runs.record import is_finite
from rlx.tasks.tool_calls import FAULTS

_COLLAPSED_ENTROPY = 0.01  # Nats a token.
_NEARLY_ALL = 0.9
_FAR_FROM_SAMPLER = 0.1  # Nats a token.
_LASTING_STEPS, _SMOOTHED_STEPS = 5, 10
_FOR_FAULT = dict.fromkeys(FAULTS, "SFT on conversations with calls first") | {
    "exception": "the tool by itself, with the arguments in samples.jsonl",
    "timeout": "a larger --tool-timeout",
    "too_long": "a larger --max-new-tokens",
}


@dataclasses.dataclass(frozen=True)
class ResolvedRun:
    """A run as a part's warnings and an `Idle` condition see it. `run["lr"]` is an option's value, or None.

    Attributes:
        recipe: the run's recipe.
        options: the recipe's options and those of training, with every default filled in.
        replaced: the default of each option that the user has given.
        task_defaults: the defaults that the task has for this recipe.
    """

    recipe: Recipe
    options: Values
    replaced: Values
    task_defaults: Values

    def __getitem__(self, name: str) -> Any:
        return self.options.get(name)

    @property
    def is_on_policy(self) -> bool:
        """Whether a rollout gives a single update, in which every ratio is 1."""
        return self["minibatches"] * self["epochs"] == 1 and not (self["staleness"] and self["correction"] == "none")

    def is_chosen(self, name: str) -> bool:
        """Tell whether the user has changed an option. Being given is not enough, as a resumed run is given all."""
        return name in self.replaced and self[name] != self.replaced[name]

    def idle_warnings(self, reason: str, *names: str) -> list[str]:
        """Say of each of these options that it does nothing, if the user has chosen it."""
        return [f"{flag(name)} does nothing {reason}" for name in names if self.is_chosen(name)]


@dataclasses.dataclass(frozen=True)
class RecentSteps:
    """The metrics of a run's last five steps, as a part's warnings see them.

    Attributes:
        rows: each step's metrics by name, as in metrics.jsonl.
        usable: the names of the options that a warning may suggest, because they would act. None allows all.
    """

    rows: list[dict[str, Any]]
    usable: Collection[str] | None = None

    def always(self, name: str, low: float = -1, high: float = float("inf")) -> bool:
        """Tell whether a metric was between `low` and `high` in every step."""
        return all(row.get(name) is not None and low <= row[name] <= high for row in self.rows)

    def mean(self, name: str) -> float:
        """Return a metric's mean. Where it is missing it counts as 0."""
        return sum(row.get(name) or 0 for row in self.rows) / len(self.rows)

    def is_usable(self, option: str) -> bool:
        return self.usable is None or option in self.usable

    @property
    def lower_learning_rate(self) -> str:
        return "a lower --lr" if self.is_usable("lr") else "a lower learning rate"

    def warning(self, fault: str, remedy: str, **by_option: str) -> str:
        """Describe a fault with its remedies: those of `by_option` whose options are usable, and then `remedy`."""
        others = [text for name, text in by_option.items() if self.is_usable(name)]
        return f"{fault}. Try {', '.join(others)}, or {remedy}" if others else f"{fault}. Try {remedy}"


def build_advice(options: Options, recipe: Recipe, inputs: ModelInputs) -> Callable[[list[dict[str, Any]]], list[str]]:
    """Warn of the options that cannot act, and return the function that advises on a run's latest metrics."""
    values = {**dict(options), **dict(inputs.keywords)}
    fields = {**type(options).model_fields, **type(inputs.keywords).model_fields}
    declared = {name: field.default for name, field in fields.items()}
    defaults = {**declared, "reward_weights": [1] * len(values["reward_weights"]), **inputs.suited}
    run = ResolvedRun(recipe, values, {name: defaults[name] for name in values.keys() & inputs.given}, inputs.suited)
    marks = ((name, mark) for name, field in fields.items() for mark in field.metadata if isinstance(mark, Idle))
    idle = {name: mark.reason for name, mark in marks if mark.condition(run)}

    warnings = [warning for name, reason in idle.items() for warning in run.idle_warnings(reason, name)]
    warnings += [warning for part in recipe.parts for warning in part.option_warnings(run)]
    asked = (recipe.defaults or {}).get("minibatches", 1)
    if asked > 1 and run.is_on_policy and not run.is_chosen("minibatches"):
        warnings.append(
            f"--prompts-per-step {run['prompts_per_step']} does not split into {asked} minibatches, "
            f"so the trust region does nothing: give a multiple of {asked}, or --epochs {asked}"
        )
    for warning in warnings:
        inputs.display.warn(warning)

    cannot_move = {  # In the direction in which advice would move them.
        "lr": run["optimizer"] is not None,
        "warm_start_steps": not (inputs.task and inputs.task.demonstrate),
        "minibatches": run["minibatches"] == 1,
        "epochs": run["epochs"] == 1,
        "staleness": not run["staleness"],
        "correction": not run["staleness"] or run["correction"] != "none",
        "max_turn_tokens": (run["max_turn_tokens"] or 0) >= run["max_new_tokens"],
    }
    return functools.partial(_advise, run, {name for name in values if name not in idle and not cannot_move.get(name)})


def _advise(run: ResolvedRun, usable: Collection[str], rows: list[dict[str, Any]]) -> list[str]:
    recipe, recent = run.recipe, RecentSteps(rows[-_LASTING_STEPS:], usable)
    ties_matter = recipe.advantages.smallest_group > 1 and not recipe.needs & {"step rewards", "teacher"}
    from_parts = [warning for part in recipe.parts for warning in part.metric_warnings(run, recent)]
    if run["curriculum"] not in (None, "none"):  # It may choose harder prompts on purpose.
        rows = recent.rows
    return [*advice_on(rows, ties_matter, usable), *from_parts]


def advice_on(rows: list[dict[str, Any]], ties_matter: bool, usable: Collection[str] | None = None) -> Iterator[str]:
    """Warn of what can go wrong under any recipe and has lasted several steps, or of a step with no update."""
    recent = RecentSteps(rows[-_LASTING_STEPS:], usable)
    is_solved = recent.always("correct", low=_NEARLY_ALL)
    if empty := next((row for row in rows if row.get("sampling/batch_filled") == 0), None):
        yield recent.warning(
            f"a step kept no group in {empty['sampling/rounds']:.0f} rounds of sampling, and made no update: the "
            f"pass rate is {empty['correct']:.0%}",
            "other prompts",
            group_size="a larger --group-size",
            max_rounds="more --max-rounds",
        )
    elif ties_matter and recent.always("frac_reward_zero_std", low=1) and not is_solved:
        yield recent.warning(
            "every group is tied (its completions all got the same reward), so the rewards teach nothing",
            "a reward that gives partial credit",
            group_size="a larger --group-size",
            temperature="another --temperature",
            warm_start_steps="more --warm-start-steps",
        )
    if fall := _fall_in_pass_rate(rows):
        yield recent.warning(
            "the share of right answers has collapsed, from {:.0%} to {:.0%}".format(*fall),
            f"{recent.lower_learning_rate}, each from an earlier checkpoint with --fork",
            correction="--correction truncate",
            staleness="a lower --staleness",
        )
    if recent.always("sampling/kl", low=_FAR_FROM_SAMPLER):
        yield recent.warning(
            "the policy has moved far from the one that sampled its rollouts",
            recent.lower_learning_rate,
            correction="--correction truncate",
            staleness="a lower --staleness",
        )
    if recent.always("entropy", high=_COLLAPSED_ENTROPY) and not is_solved:
        yield recent.warning(
            "the entropy has collapsed before the task is solved, so the policy no longer explores",
            recent.lower_learning_rate,
            temperature="a higher --temperature",
            clip_high="a larger --clip-high",
            kl_coef="a larger --kl-coef",
            entropy_coef="a larger --entropy-coef",
        )
    if recent.always("completions/clipped_ratio", low=_NEARLY_ALL):
        yield _cut_off_warning(recent)
    if recent.always("tools/failure_frequency", low=_NEARLY_ALL):
        fault = max(FAULTS, key=lambda name: recent.mean(f"tools/{name}_frequency"))
        yield f"nearly every call of a tool fails, most as tools/{fault}_frequency counts. Try {_FOR_FAULT[fault]}"
    elif recent.always("tools/call_frequency", high=0) and not is_solved:
        yield f"the model never calls a tool, so RL cannot teach it to. Try {_FOR_FAULT['malformed']}"


def _fall_in_pass_rate(rows: list[dict[str, Any]]) -> tuple[float, float] | None:
    """Return the best and the latest mean over ten steps, if the latest is less than half and a quarter lower."""
    rates = [row["correct"] for row in rows if is_finite(row.get("correct"))]
    if len(rates) < 2 * _SMOOTHED_STEPS:
        return None
    means = np.convolve(rates, np.ones(_SMOOTHED_STEPS) / _SMOOTHED_STEPS, "valid")
    return (means.max(), means[-1]) if means[-1] < min(means.max() / 2, means.max() - 0.25) else None


def _cut_off_warning(recent: RecentSteps) -> str:
    """Name the limit that cut the completions. Of an episode's two, one that cut under a quarter is not the cause."""
    if recent.mean("episodes/cut_turn_ratio") < 0.25:
        return "nearly every completion is cut off by the length limit. Try a larger --max-new-tokens, or --stop"
    lacks_room = recent.mean("episodes/out_of_tokens_ratio") >= 0.25 or not recent.is_usable("max_turn_tokens")
    flags = "--max-turn-tokens and --max-new-tokens" if lacks_room else "--max-turn-tokens"
    return f"nearly every episode is cut off, or has a turn that is. Try a larger {flags}, or --stop"
