"""Train a figure's runs: on the right seeds, with equal means and equal tuning, and so that they can be resumed."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

import rlx
from experiments.harness.budgets import Arms, require_equal
from experiments.harness.verdicts import Precondition

TUNING = {"rates": [3e-5, 1e-4, 3e-4, 1e-3], "seeds": 6, "prompts_per_step": 8}
QUICK = {"rates": [1e-4], "seeds": 1, "prompts_per_step": 1, "steps": 2}
LARGE = {**TUNING, "pilot_seeds": 5, "seeds": 20, "prompts_per_step": 64, "steps": 300}
LARGE_TRACK = {"model": "small", "difficulty": 32, "abandon": 0.1, "warm_start_steps": 5000}  # For `base_model`.

TUNED = Precondition(
    "arms whose learning rate is at an edge of the grid",
    lambda values: values[values["lr_at_edge"] == 1]["arm"].nunique(),
    below=1,
)
_MOST_WIDENINGS = 3


class Tuning(NamedTuple):
    best: dict[str, float]
    tried: list[float]

    def columns(self, arm: str) -> dict[str, float]:
        """Return what `TUNED` and the legends read."""
        return {"lr": self.best[arm], "lr_at_edge": int(self.best[arm] in (self.tried[0], self.tried[-1]))}


def tune(arms: Sequence[str], rates: Sequence[float], scores: Callable[[list[float]], pd.DataFrame]) -> Tuning:
    """Choose each arm's learning rate. While a choice is at an edge of the grid, the grid widens for every arm.

    `scores(rates)` has a row for each rate and a column for each arm, with NaN where a run failed.
    """
    tried = sorted(rates)
    if len(tried) == 1:
        return Tuning(dict.fromkeys(arms, tried[0]), tried)
    if len(tried) == 2:
        raise rlx.UserError("two learning rates are both at an edge: give three or more")
    for widenings in range(_MOST_WIDENINGS + 1):
        # A tie goes to a rate inside the grid.
        table = scores(tried).reindex([*tried[1:-1], tried[0], tried[-1]]).fillna(-np.inf)
        best = {arm: float(table.index[int(table[arm].argmax())]) for arm in arms}
        # The step before the last is repeated, so that 1, 3, 10 goes on to 30 and 100.
        beyond = [float(f"{x[0] * x[1] / x[2]:.3g}") for x in (tried, tried[::-1]) if x[0] in best.values()]
        if not beyond or widenings == _MOST_WIDENINGS:
            break
        tried = sorted([*tried, *beyond])
    return Tuning(best, tried)


@dataclasses.dataclass(frozen=True)
class Trial:
    """What a figure's `measure` is given. Its values come from `seeds`, and its choices from `pilot_seeds` alone.

    In a pilot the two are the same, and the test prompts are not used.
    """

    folder: Path
    seeds: range
    pilot_seeds: range
    unequal: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def is_pilot(self) -> bool:
        return self.seeds == self.pilot_seeds

    @property
    def compared(self) -> Path:
        """The folder of the sweep whose curves `compare` returns."""
        return self._place(self.seeds) / "arms"

    def base_model(self, **options: Any) -> Any:
        """Train one warm start for every run, so intervals cover the noise of RL and not that of the warm start."""
        return rlx.train("grpo", **options, steps=0, out=self.folder / "base", resume=True)

    def require_equal(self, arms: Arms, **shared: Any) -> None:
        require_equal(arms, shared, self.unequal)

    def sweep(self, name: str, arms: Arms, **shared: Any) -> Any:
        """Train arms that are to be compared, on this trial's seeds."""
        self.require_equal(arms, **shared)
        return self._sweep(name, arms, self.seeds, **shared)

    def search(self, name: str, arms: Arms, rates: list[float], **shared: Any) -> Any:
        """Train every arm at every learning rate, on the pilot seeds. Runs that an earlier call trained are kept."""
        return self._sweep(name, arms, self.pilot_seeds, grid={"lr": rates}, **shared)

    def compare(
        self,
        arms: Arms,
        columns: Sequence[str],
        rates: list[float],
        evaluations: int = 1,
        rate_of: Mapping[str, str] = {},
        on_test: Mapping[str, Any] = {"eval_split": "test"},
        **shared: Any,
    ) -> pd.DataFrame:
        """Tune each arm by its validation pass@1, and return some columns of its `learning_curves` on test prompts.

        An arm in `rate_of` is not tuned, and takes the learning rate of the arm that is named there. `on_test` holds
        the options that choose the test prompts.
        """
        self.require_equal(arms, **shared)
        if jax.default_backend() == "cpu":  # A batch gains little there, and each size of batch would compile again.
            shared = {"runs_per_batch": 1, **shared}
        tuned = {name: arm for name, arm in arms.items() if name not in rate_of}

        def scores(rates: list[float]) -> pd.DataFrame:
            points = self.search("search", tuned, rates, **shared, metric="pass@1", eval_every=0).ranking
            points["mean"] = points["mean"].where(points["finished"] == len(self.pilot_seeds))
            return points.pivot(index="lr", columns="arm", values="mean")

        tuning = tune([*tuned], rates, scores)
        chosen = {name: tuning.columns(rate_of.get(name, name)) for name in arms}
        spans = {name: max({**shared, **arm}["steps"] // evaluations, 1) for name, arm in arms.items()}
        arms = {name: {**arm, "lr": chosen[name]["lr"], "eval_every": spans[name]} for name, arm in arms.items()}
        split = {} if self.is_pilot else on_test
        curves = learning_curves(
            self._sweep(self.compared.name, arms, self.seeds, **shared, **split, metric="pass@1"), spans
        )
        return curves.join(pd.DataFrame(chosen).T, on="arm")[["arm", "lr", "lr_at_edge", "seed", "step", *columns]]

    def compare_over(
        self, x: str, arms: Mapping[tuple[str, float], Any], at: float, columns: Sequence[str], **options: Any
    ) -> pd.DataFrame:
        """`compare` arms that are keyed by a name and a value of `x`. A name is tuned once, where `x` is `at`."""
        keys = {f"{name}-{value}": (name, value) for name, value in arms}
        rate_of = {label: f"{name}-{at}" for label, (name, value) in keys.items() if value != at}
        values = self.compare({label: arms[key] for label, key in keys.items()}, columns, rate_of=rate_of, **options)
        values[["arm", x]] = [keys[label] for label in values["arm"]]
        return values

    def kept(self, name: str, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        """Compute a part of the values once, so that a figure whose runs have no folders can be resumed."""
        path = self._place(self.seeds) / f"{name}.csv"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            compute().to_csv(partial := path.with_suffix(".partial"), index=False)
            partial.replace(path)
        return pd.read_csv(path)

    def _sweep(self, name: str, arms: Arms, seeds: range, **shared: Any) -> Any:
        # A pilot is quiet, since the ranked table would show the effect.
        place: dict[str, Any] = {"out": self._place(seeds) / name, "resume": True, "quiet": self.is_pilot}
        return rlx.sweep(arms, seed=seeds.start, seeds=len(seeds), **place, **shared)

    def _place(self, seeds: range) -> Path:
        return self.folder / ("pilot" if seeds == self.pilot_seeds else "fresh")


def learning_curves(sweep: Any, eval_every: Mapping[str, int]) -> pd.DataFrame:
    """Return a row for each evaluation of each run, from step 0. `eval_every` is each arm's option of that name.

    Held-out results have their plain names. A training metric is `train/NAME`: its mean since the last evaluation.
    """
    runs, log = sweep.results.set_index(["arm", "seed"]), rlx.results(sweep).drop(columns="run").query("step > 0")
    starts = runs.filter(regex="^start/").rename(columns=lambda name: name.removeprefix("start/")).assign(step=0)
    spans = log.groupby(["arm", "seed", ((log["step"] - 1) // log["arm"].map(eval_every)).rename("span")])
    held_out = spans.last().filter(regex="^(eval/|step$)").rename(columns=lambda name: name.removeprefix("eval/"))
    curves = held_out.join(spans.mean().filter(regex="^(?!eval/|step$)").add_prefix("train/")).droplevel("span")
    # A run that diverged has no evaluation for its last steps.
    table = pd.concat([starts, curves]).dropna(subset="pass@1").reset_index()
    return table.sort_values("arm", key=lambda arm: arm.map([*eval_every].index), kind="stable", ignore_index=True)
