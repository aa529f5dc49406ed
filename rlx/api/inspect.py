"""`rlx.credit` and `rlx.library`: a look inside a run's latest checkpoint."""

from typing import TYPE_CHECKING, Any

import numpy as np
from etils import epath

from rlx.api import jobs
from rlx.errors import UserError, explaining
from rlx.io.console import Display
from rlx.online.learner import OnlineLearner
from rlx.parallel import devices
from rlx.rewards.built_in import completion_text
from rlx.runs.checkpoints import Checkpoints
from rlx.runs.folder import RunFolder
from rlx.runs.saved import open_run
from rlx.training.method import Shared

if TYPE_CHECKING:
    import pandas


def credit(run: epath.PathLike, **objects: Any) -> "pandas.DataFrame":
    """Return a row for each turn of the episodes that the run would train on next, with its advantage.

    Where a turn's tokens differ in it, that is their mean. Each of the estimator's `details` adds a column.
    An algorithm, task or reward that was passed to the run as an object must be passed again.
    """
    import pandas

    learner, checkpoints, step = _reopened(run, objects)
    if learner.step.grader.dialogue is None:
        raise UserError(f"the task of {RunFolder(run).path} has no environment, so it has no turns to credit")
    restored = devices.place(devices.stack_members([checkpoints.restore(step, *learner.shapes())]))
    episodes, by_token = learner.explain(*restored)
    success, rows = by_token.pop("success").reshape(-1), []
    for number, episode in enumerate(episodes):
        values = {name: x.reshape(len(episodes), -1)[number, : len(episode.tokens)] for name, x in by_token.items()}
        about = {"episode": number, "prompt": completion_text(episode.row["prompt"]), "success": success[number]}
        for turn, (action, observation, reward, *_) in enumerate(episode.turns, 1):
            means = {name: x[np.equal(episode.turn_of_token, turn)].mean() for name, x in values.items()}
            rows.append(
                {**about, "turn": turn, "action": action, "observation": observation, "reward": reward, **means}
            )
    return pandas.DataFrame(rows)


def library(run: epath.PathLike, **objects: Any) -> "pandas.DataFrame":
    """List the `prompt` and `completion` of each answer that a run's estimator has kept, as ppo-hsc does.

    They come oldest first within a shelf, and an episode has a line for each action.
    An algorithm, task or reward that was passed to the run as an object must be passed again.
    """
    import pandas

    learner, checkpoints, step = _reopened(run, objects)
    shapes = learner.shapes()[1].estimator
    if not hasattr(shapes, "kept_answers"):
        raise UserError(f"{RunFolder(run).path} keeps no library: ppo-hsc does")
    kept = checkpoints.restore(step, {}, {"estimator": shapes})[1]["estimator"].kept_answers()
    prompts = [learner.prompts.rows[prompt_id]["prompt"] for prompt_id, _ in kept]
    texts = ["\n".join(learner.step.grader.tokenizer.decode(turns)) for _, turns in kept]
    return pandas.DataFrame({"prompt": prompts, "completion": texts})


def _reopened(run: epath.PathLike, objects: dict[str, Any]) -> tuple[OnlineLearner, Checkpoints, int]:
    devices.use_compilation_cache()
    opened = open_run(run).require_language_model()
    folder, saved = opened.folder, opened.options
    algorithm = objects.pop("algorithm", saved["algorithm"])
    with explaining("this sets the run up as --resume would", UserError):
        job = jobs.prepare(algorithm, {**objects, "track": []}, None, folder, True, Display(silent=True), Shared())
    if job.saved_step is None:
        raise UserError(f"the run in {folder.path} has no checkpoint yet")
    if not isinstance(job.setup.learner, OnlineLearner):
        raise UserError(f"{folder.path} is a run of {saved['algorithm']}, and not of online RL")
    Display().note(f"the checkpoint of step {job.saved_step}")
    return job.setup.learner, Checkpoints(folder), job.saved_step
