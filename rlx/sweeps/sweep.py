"""Run a sweep: every algorithm with every setting on every seed, each an ordinary run folder inside the sweep's."""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from etils import epath

from rlx.api import jobs, resuming
from rlx.api.memory import warn_of_memory
from rlx.api.setup import find_method
from rlx.api.train import unused_path
from rlx.config.schema import flag, with_defaults
from rlx.data.formats.memory import holding_rows
from rlx.errors import RunFailed, UserError, explaining, suggestion
from rlx.io import storage
from rlx.io.console import Display, plain_console, printable
from rlx.io.credentials import holds_credential
from rlx.online.learner import OnlineLearner
from rlx.parallel import devices, hosts
from rlx.rewards.options import COMPOSING
from rlx.rollout.results import own_result
from rlx.runs.folder import CURVES, RunFolder
from rlx.runs.record import LOWER_IS_BETTER, NOTHING_SCORED
from rlx.runs.sweep_index import SWEEP, Entry, read_index, write_index
from rlx.sweeps import slurm
from rlx.sweeps.batches import TEST, needing_warm_starts, plan_batches, train_all, unfinished_jobs
from rlx.sweeps.points import Point, SweepOptions, expand_points, first_seed, with_earlier_defaults
from rlx.sweeps.ranking import best_by_arm, print_ranking, rank, ranking_rows, results_rows, write_results
from rlx.sweeps.spec import gather_sweep, save_sweep
from rlx.training.callbacks import Callback, find_callbacks
from rlx.training.method import Shared
from rlx.training.options import is_model

if TYPE_CHECKING:
    import pandas

_FRESH_SEEDS = 100_000  # Past the first seed, and so past any that the sweep can have used.
_TOTAL_REWARD_OPTIONS = ("reward", *COMPOSING)


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A finished or stored sweep: its folder, and its results as pandas tables."""

    path: epath.Path

    def __fspath__(self) -> str:
        return str(storage.absolute(self.path))

    @property
    def results(self) -> "pandas.DataFrame":
        """A table with a row for each run, as in results.csv."""
        import pandas

        return pandas.DataFrame(results_rows(read_index(self.path)))

    @property
    def ranking(self) -> "pandas.DataFrame":
        """A table with a row for each point, the best first, as in ranking.csv."""
        import pandas

        return pandas.DataFrame(ranking_rows(rank(read_index(self.path))))

    @property
    def test(self) -> "Sweep":
        """The sweep of the runs that `retest_seeds` asked for."""
        return Sweep(self.path / TEST)


@holding_rows()
def sweep(
    algorithms: Any = None,
    *,
    out: epath.PathLike | None = None,
    config: epath.PathLike | None = None,
    resume: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
    callbacks: Any = None,
    **options: Any,
) -> Sweep:
    """Train every point (an algorithm with one setting of the options) on every seed, and rank the points.

    Args:
        algorithms: what `rlx.train` takes, or a list of those, or named arms: a dict from a name to an algorithm,
            or to a dict with an `algorithm` and that arm's own options, `grid` and `random`.
        out: the folder in which the sweep is written. Default: a new one under `runs/`.
        config: a YAML file of options, which may also hold `arms`.
        resume: carry on the sweep in `out`, or start it. Options that are not given keep their saved values.
        dry_run: check everything, print the points and the compilations, and write nothing.
        quiet: show no progress and no ranking.
        callbacks: as in `rlx.train`, for every run. A run that one has stopped counts as finished.
        options: those of `rlx sweep --help`, such as `seeds=5`, `grid={"lr": [1e-4, 3e-4]}` and
            `random={"lr": (1e-5, 1e-3, "log")}`, and the training options that all arms share.
    """
    if resume and out is None:
        raise UserError("--resume needs --out, the folder of the sweep to carry on")
    if len(hosts.exchange(None)) > 1:
        raise UserError("a sweep runs in one process: use --submit slurm for several machines")
    folder = RunFolder(out if out is not None else unused_path("sweep"))
    arms, how, common = gather_sweep(algorithms, options, config, folder, resume)
    points, first = expand_points(arms, how, common, folder), first_seed(common)
    points = with_earlier_defaults(points, folder, first)
    callbacks = find_callbacks(callbacks)
    if how.submit != "none":
        if callbacks:
            raise UserError("--submit cannot send callbacks to a job")
        if any(is_model(point.options.get("model")) for point in points):
            raise UserError("--submit cannot send a Model object to a job: give its run folder, or FILE.py:NAME")
        for name in (name for point in points for name, x in point.options.items() if holds_credential(name, x)):
            raise UserError(f"--submit would write the credential {flag(name)} to disk: read it from the environment")
        slurm.check(how, folder.path)
    devices.use_compilation_cache()
    with Display(quiet, in_sweep=True) as display, jobs.naming_the_folder(folder):
        shared = Shared()
        search = Stage(folder, points, range(first, first + how.seeds), how, display, shared)
        fresh = range(first + _FRESH_SEEDS, first + _FRESH_SEEDS + how.retest_seeds)
        if fresh:
            _check_retest(points, folder, search, display, shared)
        if dry_run:
            search.describe()
            return Sweep(folder.path)
        with folder.claim():
            save_sweep(folder, arms, how, {**search.horizon(), **common})
            best = search.run(callbacks)
        if fresh and best:
            with (test_folder := RunFolder(folder.path / TEST)).claim():
                retest = Stage(test_folder, list(map(_on_test, best)), fresh, _retest_options(search), display, shared)
                retest.run(callbacks)
    if not quiet:
        _print_results(folder.path, retested=bool(fresh and best))
    return Sweep(folder.path)


class Stage:
    """Every point on every seed, in one folder: the search, or its retest. Creating one checks every run."""

    def __init__(
        self,
        folder: RunFolder,
        points: Sequence[Point],
        seeds: range,
        how: SweepOptions,
        display: Display,
        shared: Shared,
    ) -> None:
        self._folder, self._points, self._display = folder, points, display
        self._entries: list[Entry] = []
        self._requests: dict[epath.Path, slurm.Request] = {}
        self.jobs: list[jobs.Job] = []
        # A name can follow from a file's path, and the file may have moved.
        earlier = read_index(folder.path) if folder.has(SWEEP) else None
        names = {
            (x.arm, x.seed, json.dumps(x.options, sort_keys=True)): x.run for x in (earlier.entries if earlier else ())
        }
        for seed in seeds:
            for point in points:
                name = point.folder_name(seed)
                name = names.get((point.arm, seed, json.dumps(point.shown, sort_keys=True)), name)
                request = slurm.Request(point.algorithm, point.options | {"seed": seed}, str(folder.path / name))
                with explaining(name, UserError):
                    job = request.prepare(display, shared)
                warn_of_memory(job, display, how.runs_per_batch or 1)
                self.jobs.append(job)
                self._requests[job.folder.path] = request
                algorithm, steps = job.setup.config["algorithm"], job.setup.config["steps"]
                self._entries.append(Entry(job.folder, name, point.arm, algorithm, seed, point.shown, steps))
        for job, on_first_seed in zip(self.jobs, itertools.cycle(self.jobs[: len(points)])):
            resuming.require_same_options(
                on_first_seed.folder, on_first_seed.setup.config, job.setup.config | {"seed": seeds[0]}
            )
        self._pending = unfinished_jobs(self.jobs)
        self.how = _with_metric(how, self.jobs, earlier and earlier.metric, display)

    def horizon(self) -> dict[str, int]:
        """Return the schedule's length to save with the sweep, so that runs which join it later share the schedule."""
        first, *others = {job.setup.config.get("schedule_steps") for job in self.jobs}
        return {} if first is None or others else {"schedule_steps": first}

    def describe(self) -> None:
        programs = plan_batches(self._pending, self.how.runs_per_batch)
        labels = {entry.folder.path: entry.label for entry in self._entries}
        print(self._counts())
        for number, batches in enumerate(programs, 1):
            runs = [job for batch in batches for job in batch.jobs]
            print(f"compilation {number}: {len(runs)} runs, {batches[0].size} at a time")
            for label in dict.fromkeys(labels[job.folder.path] for job in runs):
                mine = [job for job in runs if labels[job.folder.path] == label]
                seeds = ", ".join(str(job.setup.config["seed"]) for job in mine)
                notes = mine[0].fork.notes if mine[0].fork else []
                print(printable("\n    ".join([f"  {label}  (seeds {seeds})", *notes])))

    def run(self, callbacks: Sequence[Callback]) -> list[Point]:
        """Train the pending runs, and return the best point of each arm that has one."""
        from rlx.plots.curves import draw_sweep  # matplotlib is slow to import.

        path, how = self._folder.path, self.how
        write_index(path, self._entries, str(how.metric), bool(how.minimize))
        self._display.note(f"{self._counts()}, in {path}")
        write_results(path)
        try:
            if how.submit != "none":
                slurm.submit(self._pending, self._requests, path, how, self._display)
            else:
                train_all(self._pending, path, how.runs_per_batch, self._display, callbacks)
        finally:
            write_results(path)
        self._folder.write(CURVES, draw_sweep(path))
        index = read_index(path)
        best = best_by_arm(rank(index))
        if all(entry.status == "diverged" for entry in index.entries):
            reason = index.entries[0].summary["diverged"]
            advice = "" if NOTHING_SCORED in reason else ": try a lower --lr or --warm-start-lr"
            raise RunFailed(f"every run in {path} diverged ({reason}){advice}")
        for arm in {point.arm for point in self._points} - best.keys():
            self._display.warn(f"the arm {arm} has no best point, since none finished on every seed")
        return [point for point in self._points if point.arm in best and best[point.arm].options == point.shown]

    def _counts(self) -> str:
        counts = {
            "points": len(self._points),
            "runs": len(self.jobs),
            "still to train": len(self._pending),
            "warm starts": len(needing_warm_starts(self._pending, self._folder.path)),
            "compilations of the step": len(plan_batches(self._pending, self.how.runs_per_batch)),
        }
        return ", ".join(f"{name} {count}" for name, count in counts.items())


def _with_metric(how: SweepOptions, runs: Sequence[jobs.Job], earlier: str | None, display: Display) -> SweepOptions:
    """Rank by the score that chooses each run's best step, unless another was chosen. Every run must have it."""
    metric = how.metric or _common_score(runs, display)
    for job in runs:
        known = job.setup.learner.result_names
        if metric not in known:
            hint = suggestion(metric, known)
            raise UserError(
                f"{job.folder.path.name}: --metric {metric} is not a held-out result{hint}: {', '.join(known)}"
            )
    finals = (job.folder.read_summary(missing_ok=True).get("final") for job in runs)
    if earlier and not how.metric and any(final and metric not in final for final in finals):
        metric = earlier  # The first release did not measure every score.
    return with_defaults(how, metric=metric, minimize=metric.rpartition("/")[2] in LOWER_IS_BETTER)


def _common_score(runs: Sequence[jobs.Job], display: Display) -> str:
    """Choose the default metric. Totals of different rewards do not compare, so then it is the correctness reward."""
    learners = [job.setup.learner for job in runs]
    online = [job for job in runs if isinstance(job.setup.learner, OnlineLearner)]
    optimised = {str([job.setup.config[name] for name in _TOTAL_REWARD_OPTIONS]) for job in online}
    if len(optimised) < 2 or learners[0] is not online[0].setup.learner:
        return learners[0].score
    rewards = [job.setup.learner.step.grader.rewards for job in online]
    first, *others = {own_result(each, each.correct_index) for each in rewards}
    metric = "pass@1" if others else first
    display.note(f"the runs optimise different rewards, so they are ranked by {metric}. --metric chooses another")
    return metric


def _on_test(point: Point) -> Point:
    """Make a point evaluate on the test prompts. An environment has none, and a fresh seed gives fresh episodes."""
    has_prompts = "eval_split" in find_method(point.algorithm).options.model_fields
    return dataclasses.replace(point, fixed=point.fixed | {"eval_split": "test"}) if has_prompts else point


def _retest_options(search: Stage) -> SweepOptions:
    """Drop the held-out set's name from the metric, since the test prompts are one set with no name."""
    how = search.how
    set_name, _, metric = str(how.metric).partition("/")
    is_from_a_set = any(set_name in job.setup.facts["data"].get("held_out_sets", ()) for job in search.jobs)
    return how.model_copy(update={"metric": metric}) if is_from_a_set else how


def _check_retest(points: Sequence[Point], folder: RunFolder, search: Stage, display: Display, shared: Shared) -> None:
    """Check that the retest can run, before the search and not hours later."""
    if any(job.setup.config.get("eval_split") == "test" for job in search.jobs):
        raise UserError("--retest-seeds needs a sweep that chooses on validation prompts, and not --eval-split test")
    has_begun = RunFolder(folder.path / TEST).has(SWEEP)  # Its forks then need no parent.
    for point in (_on_test(point) for point in points if not (has_begun and "fork" in point.options)):
        slurm.Request(point.algorithm, point.options, str(folder.path / TEST / "check")).prepare(display, shared)


def _print_results(path: epath.Path, retested: bool) -> None:
    console = plain_console(stderr=False)
    console.print("\n")
    print_ranking(path, console)
    if retested:
        console.print("\nEach arm's best point, on test prompts and fresh seeds:")
        print_ranking(path / TEST, console)
    notes = [f"\nresults: {path / 'results.csv'}", f"curves: {path / CURVES}"]
    if not retested:
        notes.append(
            "A chosen point's score is flattered by the choice. To rerun each arm's best on test prompts and fresh "
            f"seeds:\n  rlx sweep --out {path} --resume --retest-seeds 5"
        )
    console.print(printable("\n".join(notes)), soft_wrap=True)
