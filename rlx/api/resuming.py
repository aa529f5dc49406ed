"""The checks that make a resumed run the same run."""

from collections.abc import Mapping
from typing import Any

from rlx import control
from rlx.api import model_choice, provenance
from rlx.api.setup import TrainOptions
from rlx.config import user_code
from rlx.config.code_hash import is_unchanged
from rlx.config.schema import MAY_CHANGE, as_list, flag
from rlx.config.tunable import later_defaults
from rlx.errors import UserError
from rlx.io.credentials import WITHHELD, scrubbed
from rlx.runs.folder import MODEL, RunFolder
from rlx.runs.stored import changed_files, is_resolved
from rlx.training.method import RunOptions

MAY_CHANGE_OPTIONS = {name for name, field in TrainOptions.model_fields.items() if MAY_CHANGE in field.metadata}


def require_free(folder: RunFolder, resume: bool) -> None:
    """Refuse a folder that holds anything that a run would overwrite, unless it is a run to be resumed."""
    if folder.is_taken() and not resume:
        raise UserError(f"{folder.path} already holds a run: carry it on with --resume, or choose another --out")
    if folder.is_taken() and not is_resolved(folder.read_options()):
        raise UserError(f"{folder.path} is not a run, and holds files that one would overwrite: choose another --out")


def require_same_code(folder: RunFolder, saved: Mapping[str, Any], algorithm: str, given: Mapping[str, Any]) -> None:
    """Check the algorithm, model, task and rewards first, since the run's other options depend on them."""
    named = {name: provenance.recorded(name, given[name]) for name in ("task", "model", "env") if name in given}
    named = {"algorithm": algorithm, **({"task": None} if "data" in given else {}), **named}
    rewards = as_list(given.get("reward"))
    if rewards and all(isinstance(reward, str) for reward in rewards):
        named["reward"] = provenance.recorded("reward", rewards)
    require_same_options(folder, saved, named)


def differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Describe each option that differs from a stored run's. One that its release lacked had its default there."""
    fields = (RunOptions if "env" in saved else TrainOptions).model_fields
    defaults = {name: field.default for name, field in fields.items()}
    for algorithm in control.ALGORITHMS.values() if "env" in saved else ():
        defaults |= later_defaults(algorithm)
    saved, now = scrubbed(defaults | dict(saved)), scrubbed(dict(now))
    return {
        name: f"{name if name == 'algorithm' else flag(name)} was {saved[name]!r} and is now {value!r}"
        for name, value in now.items()
        if name in saved and WITHHELD not in (value, saved[name]) and not user_code.is_same(value, saved[name])
    }


def require_same_options(folder: RunFolder, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if changes := [text for name, text in differences(saved, now).items() if name not in MAY_CHANGE_OPTIONS]:
        raise _refusal(folder, "; ".join(changes))


def require_steps(folder: RunFolder, done: int, steps: int) -> None:
    if steps < done:
        raise _refusal(folder, f"it has taken {done} steps already, more than --steps {steps}")


def require_same_inputs(folder: RunFolder, facts: Mapping[str, Any]) -> None:
    before = folder.read_summary()
    for name in facts["user_code"]:
        if not is_unchanged(facts["user_code"].get(name), before["user_code"].get(name)):
            is_code = "reward_model" not in name and name not in (model_choice.WEIGHTS, model_choice.TEACHER)
            raise _refusal(
                folder,
                f"the {'code of the ' if is_code else ''}{name} has changed{changed_files(folder) if is_code else ''}",
            )
    if before.get("model") and facts.get("model") not in (None, before["model"]):
        raise _refusal(folder, "the files of its --model have been replaced")
    (train, sets), (earlier_train, earlier) = (provenance.data_hashes(x["data"]) for x in (facts, before))
    if train != earlier_train:
        raise _refusal(folder, "the training data (--data) has changed")
    if "held_out" not in facts["data"]:
        return
    if [digest for _, digest in sets] != [digest for _, digest in earlier]:
        raise _refusal(folder, "the held-out data (--eval-data) has changed")
    if sets != earlier:
        raise UserError(f"--eval-data: keep the run's names, as {' '.join(f'{name}=SOURCE' for name, _ in earlier)}")


def _refusal(folder: RunFolder, reason: str) -> UserError:
    or_model = ", or for its weights alone as --model" if folder.has(MODEL) else ""
    return UserError(f"cannot resume {folder.path}: {reason}. To go on in a new run, give it as --fork{or_model}")
