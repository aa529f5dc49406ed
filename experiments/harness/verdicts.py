"""From measured values to a verdict. No figure states its own."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, SupportsFloat

Kind = Literal["empirical", "identity", "by construction"]
# A value, then the low and high ends of its interval. An `rlx.statistics.Interval` is one.
Effect = tuple[SupportsFloat, SupportsFloat, SupportsFloat]

NOT_TESTED, FAILS, UNDECIDED = "not tested", "not reproduced", "inconclusive"
# What a check is called when it passes, from the one that says most.
HOLDS = {"empirical": "reproduced", "by construction": "holds by construction", "identity": "identity holds"}


@dataclasses.dataclass(frozen=True)
class _Bounded:
    quantity: str
    measure: Callable[[Any], Any]  # A pure function of the figure's table of values.
    _: dataclasses.KW_ONLY
    above: float = -math.inf
    below: float = math.inf

    def __post_init__(self) -> None:
        if not self.above < self.below or (math.isinf(self.above) and math.isinf(self.below)):
            raise ValueError(f"the bounds on {self.quantity!r} must be able both to hold and to fail")


class Precondition(_Bounded):
    """The mechanism under test acted only if `measure` gives a number strictly within the bounds."""

    def is_met(self, value: float) -> bool:
        return bool(self.above < value < self.below)


@dataclasses.dataclass(frozen=True)
class Criterion(_Bounded):
    """If the claim is true, `quantity` is strictly within the bounds. `measure` gives its `Effect`.

    An interval around an effect of nothing never leaves a bound of 0, however many seeds there are. So a claim may name
    the smallest effect that `matters`, as a distance inside the bound. An interval that includes the bound then fails
    if it rules that effect out.
    """

    kind: Kind = dataclasses.field(default="empirical", kw_only=True)
    matters: float = dataclasses.field(default=0, kw_only=True)

    def judge(self, effect: Effect) -> str:
        """Only an interval that lies wholly inside the bounds, or wholly short of what matters, decides."""
        value, low, high = map(float, effect)
        if not all(map(math.isfinite, (value, low, high))):
            return UNDECIDED
        if self.above < low and high < self.below:
            return HOLDS[self.kind]
        return FAILS if high <= self.above + self.matters or self.below - self.matters <= low else UNDECIDED


# These two check rlx's code, and are no evidence for a paper: one follows from a formula, and one from the setting.
Identity = functools.partial(Criterion, kind="identity")
ByConstruction = functools.partial(Criterion, kind="by construction")


def overall(verdicts: Iterable[str]) -> str:
    """A claim needs all of its checks, and is reproduced only if one of them is empirical."""
    found = set(verdicts)
    return next((verdict for verdict in (NOT_TESTED, FAILS, UNDECIDED, *HOLDS.values()) if verdict in found), UNDECIDED)
