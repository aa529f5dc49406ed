"""Held-out results on fixed examples."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rlx.data.examples import Example, example_groups
from rlx.models.network import Params
from rlx.parallel import devices
from rlx.rollout.results import shown_indices
from rlx.runs.record import Evaluation
from rlx.statistics import standard_error
from rlx.supervised.batches import Batch, Examples, over_batches
from rlx.supervised.fitting import Fitter
from rlx.supervised.objective import Objective
from rlx.training.learner import Report


@dataclasses.dataclass(frozen=True, eq=False)
class HeldOut:
    """The evaluation of an objective on held-out examples."""

    fitter: Fitter
    examples: Examples
    rows_at_once: int

    def outputs(self, objective: Objective, base: Params | None, params: Params, report: Report) -> Any:
        """Return the model's outputs, and each example's lengths and labels, as `[members, examples, ...]`."""
        done = 0

        def batch_outputs(batch: Batch) -> Any:
            nonlocal done
            report("evaluation", done, len(self.examples), {})
            done += self.rows_at_once
            batch = devices.stack_members([batch])
            return self.fitter.outputs(objective, base, params, batch), batch.mask.sum(-1), batch.wins

        return over_batches(batch_outputs, self.examples, min(self.rows_at_once, len(self.examples)), axis=1)

    def results(self, objective: Objective, found: Any, reference: Any, lists_all: bool = False) -> Evaluation:
        """Sum up one member's `outputs`. Standard errors go by prompt, since examples that share one are alike.

        With `lists_all`, the samples are every example, each with its own results and its `row`.
        """
        outputs, lengths, wins = found
        examples: Sequence[Example] = getattr(self.examples, "examples", [])
        groups = np.unique(example_groups(examples), return_inverse=True)[1] if examples else np.arange(len(lengths))
        counts, measured = jax.device_get(_measure(objective, outputs, reference, lengths, wins))
        results: dict[str, Any] = {"n": int(groups.max()) + 1, "examples": len(lengths)}
        for name in sorted(measured, key=lambda name: (name != objective.score, name != "loss")):
            results |= _ratio(name, measured[name], counts, groups)
        for name, value in objective.set_metrics(outputs, reference, examples).items():
            results |= _ratio(name, value, np.ones(len(value)), groups) if np.ndim(value) else {name: float(value)}
        samples = []
        for index in range(len(examples)) if lists_all else shown_indices(len(examples)):
            output, anchor = jax.tree.map(lambda x, index=index: x[index], (outputs, reference))
            samples.append(
                {"prompt": examples[index].row["prompt"], **objective.shown(output, anchor, examples[index])}
            )
            if lists_all:
                own = {name: values[index] / counts[index] for name, values in measured.items()}
                samples[-1] = {"group": groups[index], **samples[-1], **own, "row": examples[index].row}
        return Evaluation(results, samples)


@jax.jit
def _measure(objective: Objective, outputs: Any, reference: Any, lengths: jax.Array, wins: jax.Array) -> Any:
    return objective.count(lengths), objective.measure(outputs, reference, lengths, wins)


def _ratio(name: str, sums: np.ndarray, counts: np.ndarray, groups: np.ndarray) -> dict[str, float]:
    sums, counts = (np.bincount(groups, np.asarray(x, float)) for x in (sums, counts))
    mean = sums.sum() / counts.sum()
    error = standard_error(sums - mean * counts) / counts.mean()
    return {name: float(mean), f"{name}_stderr": float(error)}
