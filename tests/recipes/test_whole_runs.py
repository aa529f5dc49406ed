"""Every recipe through the real trainer: resumed, and as a member of a sweep."""

from pathlib import Path

import pytest

import rlx
from rlx.recipes.declare import PUBLISHED

pytestmark = [pytest.mark.learning, pytest.mark.usefixtures("one_layer")]

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_algorithm.py"
SMALL = {"difficulty": 3, "prompts_per_step": 4, "group_size": 4, "eval_samples": 1, "eval_prompts": 2, "quiet": True}
SMALL |= {"task": "grid", "warm_start_steps": 0, "lr": 1e-4, "dtype": "float32"}
OWN = {"vapo": {"value_pretrain_steps": 1}, "ppo-hsc": {"difficulty": 4, "fill_rollouts": 2}}
OWN["dapo"] = {"overlong_filtering": False}  # A random model's completions are all cut off.
TURNS = {"task": "key-door", "max_turns": 2}
CASES = [(name, TURNS if name == "hcapo" else OWN.get(name, {})) for name in PUBLISHED]
CASES += [
    *((name, OWN[name] | TURNS) for name in OWN),
    ("grpo", {"lora_rank": 2}),
    (
        "grpo",
        {"supervision": "process", "step_reward": lambda completion_ids: [[(1, i[0] % 2)] for i in completion_ids]},
    ),
    ("grpo", {"reset_reference_every": 3}),
    ("mix", {"surrogate": "gspo", "advantages": "gdpo", "keep": "dapo"}),
    (f"{EXAMPLE}:ranked", {"power": 2}),
]


@rlx.Verifier
def even(prompt, answer):
    return answer[0] % 2 == 0


@pytest.mark.parametrize("algorithm", [name for name in PUBLISHED if name not in (*OWN, "hcapo")])
def test_every_other_recipe_takes_turns(tmp_path, algorithm, needed_by):
    run = rlx.train(algorithm, **SMALL | TURNS | needed_by(algorithm), reward=even, steps=1, out=tmp_path / "run")
    assert (rlx.results(run)["grad_norm"] > 0).all()


def metrics(run):
    return rlx.results(run).drop(columns=["run", "step_time"])


@pytest.mark.parametrize(("algorithm", "options"), CASES, ids=[f"{Path(name).name}-{'-'.join(x)}" for name, x in CASES])
def test_a_recipe_resumes_exactly_and_trains_alike_in_a_sweep(tmp_path, algorithm, options, needed_by):
    options = {**SMALL, **options, **needed_by(algorithm), "reward": even}
    for steps in (2, 4):
        resumed = rlx.train(algorithm, **options, steps=steps, out=tmp_path / "resumed", resume=True)
    unbroken = metrics(rlx.train(algorithm, **options, steps=4, out=tmp_path / "unbroken"))
    assert metrics(resumed).equals(unbroken)
    assert (unbroken["grad_norm"] > 0).any()
    sweep = rlx.sweep({"arm": algorithm}, **options, steps=2, seeds=2, out=tmp_path / "sweep")
    assert metrics(sweep.path / "arm-seed=0").to_numpy() == pytest.approx(unbroken[:2].to_numpy(), rel=2e-3, abs=1e-4)
