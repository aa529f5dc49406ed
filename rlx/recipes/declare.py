"""What a recipe declares: its name, the recipe that it extends, and the options that several recipes share."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, TypeVar, cast

from pydantic import Field, NonNegativeFloat

from rlx.config.schema import Idle, Values, flag, function_name
from rlx.errors import UserError, suggestion
from rlx.online.recipe import Recipe

RecipeFunction = TypeVar("RecipeFunction", bound=Callable[..., Recipe])
Audit = Callable[[Any, Any, Any], Any]  # From totals [B, G], rewards [B, G, K] and weights [K] to advantages [B, G].

PUBLISHED: dict[str, Callable[..., Recipe]] = {}
DEFAULT_TASKS: dict[str, str] = {}
AUDITS: dict[str, Audit] = {}
_FOR_SHORT_ANSWERS: dict[str, Any] = {}  # By ALGORITHM:OPTION, as in a task's defaults.

# One update leaves every ratio at 1, where no trust region acts.
SEVERAL_UPDATES = {"minibatches": 4}
ONE_UPDATE = Idle(
    lambda run: run.is_on_policy,
    "with one update a rollout, which leaves every ratio at 1: give --minibatches or --epochs above 1",
)

Share = Annotated[float, Field(ge=0, le=1)]
ClipLow = Annotated[Share, "The ratio is clipped below at 1 minus this.", ONE_UPDATE]
ClipHigh = Annotated[NonNegativeFloat, "The ratio is clipped above at 1 plus this.", ONE_UPDATE]
KLCoef = Annotated[NonNegativeFloat, "The weight of the KL penalty. At 0 no reference is kept."]
Ddof = Annotated[int, Field(ge=0, le=1), "A group's variance divides by its size less this. TRL and verl use 1."]
Lambda = Annotated[Share, "GAE's lambda. At 0 an advantage rests on the critic, and at 1 on the whole return."]
CriticLrScale = Annotated[NonNegativeFloat, "The critic's learning rate, as a multiple of the policy's."]
TokenLevelLoss = Annotated[bool, "Give every token of a minibatch the same weight, rather than every completion."]


def idle_at_zero(option: str) -> Idle:
    """Mark an option that does nothing while another `option` is 0."""
    return Idle(lambda run: run[option] == 0, f"unless {flag(option)} is above 0")


def published(
    name: str, task: str | None = None, short_answers: Values | None = None, audit: Audit | None = None
) -> Callable[[RecipeFunction], RecipeFunction]:
    """Give a built-in recipe its name on the command line.

    Args:
        name: the name.
        task: the default task, if the usual one cannot show the recipe's point.
        short_answers: other defaults for its options, on a task whose own defaults have `short_answers`.
        audit: its advantages, which `rlx score` then shows in the column NAME_advantage.
    """

    def register(function: RecipeFunction) -> RecipeFunction:
        PUBLISHED[name] = function
        _FOR_SHORT_ANSWERS.update({f"{name}:{option}": x for option, x in (short_answers or {}).items()})
        if task:
            DEFAULT_TASKS[name] = task
        if audit:
            AUDITS[name] = audit
        return function

    return register


def with_published_defaults(task_defaults: Values) -> dict[str, Any]:
    """Replace a task's `short_answers` with the defaults that the recipes have published for such a task."""
    own = dict(task_defaults)
    return _FOR_SHORT_ANSWERS | own if own.pop("short_answers", False) else own


def extends(
    parent: Callable[..., Recipe], /, *, without: Collection[str] = (), **defaults: Any
) -> Callable[[RecipeFunction], RecipeFunction]:
    """Give a recipe the options of another, which it then receives in its `**options`.

    They come with their ranges and descriptions, and work as flags, in config files and in sweeps. The
    parent's default task carries over too, as do a task's defaults for the options that are left as they were.

    Args:
        parent: the function whose options are taken over. A keyword of the new recipe replaces one of the same name.
        without: the names of options to leave out, such as those of a part that the new recipe replaces.
        **defaults: new defaults for any of the parent's options.

    Examples:
        >>> from rlx.recipes import EntropyBonus, grpo
        >>> @extends(grpo, kl_coef=0.01)
        ... def curious(bonus: float = 0.1, **options):
        ...     recipe = grpo(**options)
        ...     return recipe.replace(penalties=(*recipe.penalties, EntropyBonus(bonus)))
        >>> curious(bonus=0.2).penalties
        (KLPenalty(coefficient=0.01), EntropyBonus(coefficient=0.2))
    """

    def decorate(function: RecipeFunction) -> RecipeFunction:
        if not inspect.getfullargspec(function).varkw:
            raise UserError(f"{function_name(function)} extends {function_name(parent)}, so it must take **options")
        own, offered = _keywords(function), _keywords(parent)
        for name in {*without, *defaults} - offered.keys():
            raise UserError(f"{function_name(parent)} has no option {name}{suggestion(name, offered)}")
        taken = [x for name, x in offered.items() if name not in (*own, *without)]
        every = [x.replace(default=defaults.get(x.name, x.default)) for x in (*own.values(), *taken)]
        signature = inspect.Signature(sorted(every, key=lambda x: (x.kind, x.default is not x.empty)))

        @functools.wraps(function)
        def extended(*args: Any, **kwargs: Any) -> Recipe:
            given = signature.bind(*args, **kwargs)
            given.apply_defaults()
            return function(**given.arguments)

        vars(extended).update(__signature__=signature, parent=parent, kept={x.name for x in taken} - {*defaults})
        extended.__annotations__ = {x.name: x.annotation for x in every if x.annotation is not x.empty}
        return cast(RecipeFunction, extended)

    return decorate


def published_name(recipe: Any, option: str | None = None) -> str | None:
    """Name the built-in recipe that this is, or that it extends or presets with any `option` left as it was."""
    if isinstance(recipe, functools.partial):
        return None if option in recipe.keywords else published_name(recipe.func, option)
    name = next((name for name, known in PUBLISHED.items() if known is recipe), None)
    inherits = hasattr(recipe, "kept") and option in (None, *recipe.kept)
    return name or (published_name(recipe.parent, option) if inherits else None)


def _keywords(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function, eval_str=True).parameters
    return {name: x for name, x in parameters.items() if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
