"""Check, before they train, that the arms of a comparison are given the same means."""

import itertools
import math
import tempfile
from collections.abc import Container, Iterator, Mapping
from typing import Any

from rlx import UserError
from rlx.api import jobs
from rlx.io.console import Display
from rlx.runs.folder import RunFolder
from rlx.sweeps.points import SweepOptions
from rlx.training.method import Shared

Arms = Mapping[str, Mapping[str, Any]]


def budget(config: Mapping[str, Any], is_rate_given: bool) -> dict[str, str]:
    """Say what a run is given, from its resolved options."""
    prompts = config["steps"] * config.get("prompts_per_step", 0)
    online_steps = max(config["steps"] - config.get("offline_steps", 0), 0)
    moves = online_steps * config.get("envs", 1) * config.get("rollout_steps", 0)
    more = " or more" * bool(config.get("dynamic_sampling"))
    policy_steps = config["steps"] - config.get("value_pretrain_steps", 0)
    updates_a_step = math.prod(config.get(name, 1) for name in ("epochs", "minibatches", "updates_per_step"))
    kl_coef, kl_target = config.get("kl_coef", 0), config.get("kl_target", 0)
    return {
        "prompts": f"{prompts}{more}",
        "samples": f"{prompts * config.get('group_size', 0) + moves}{more}",
        "updates": f"{policy_steps * updates_a_step}",
        "kl": f"{kl_coef:g}" + f" towards {kl_target:g}" * bool(kl_coef and kl_target),
        "tuning": f"a learning rate of {config['lr']:g}" if is_rate_given else "its default learning rate",
    }


def require_equal(arms: Arms, shared: Mapping[str, Any], unequal: Container[str]) -> None:
    """Refuse a difference that `unequal` does not declare, as `WHAT` for all arms or as `ARM:WHAT` for one."""
    found: dict[str, dict[str, str]] = {}
    runs = list(_resolved(arms, shared))
    # Defaults may differ. Once one arm's rate is chosen by hand, all must have that rate.
    is_rate_given = any("lr" in options for _, options, _ in runs)
    for arm, _, config in runs:
        for what, amount in budget(config, is_rate_given).items():
            if what not in unequal and f"{arm}:{what}" not in unequal:
                found.setdefault(what, {}).setdefault(amount, arm)
    for what, arm_with in found.items():
        if len(arm_with) > 1:
            amounts = ", ".join(f"{arm} has {amount}" for amount, arm in arm_with.items())
            raise UserError(f"the arms differ in {what} ({amounts}): make them equal, or give the reason in UNEQUAL")


def _resolved(arms: Arms, shared: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any], Mapping[str, Any]]]:
    """Set up each point of each arm's grid as `rlx.train` would, which also finds any mistake in its options."""
    cache = Shared()
    with tempfile.TemporaryDirectory() as empty, Display(silent=True) as display:
        for arm, own in arms.items():
            options = {**shared, **own}
            algorithm, grid = options.pop("algorithm"), options.pop("grid", {})
            options = {name: x for name, x in options.items() if name not in SweepOptions.model_fields}
            for point in itertools.product(*grid.values()):
                given = options | dict(zip(grid, point, strict=True))
                job = jobs.prepare(algorithm, given, None, RunFolder(empty), False, display, cache)
                yield arm, given, {name: x for name, x in job.setup.config.items() if x is not None}
