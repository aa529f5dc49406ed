"""Whole runs with tools: programs in the shapes that TRL documents, the command line, resuming, and several devices."""

import json
import random
from pathlib import Path

import pandas
import pytest

import rlx
from rlx.api.catalog import RECIPES
from rlx.api.setup import set_up
from rlx.cli import main
from rlx.io.console import Display
from rlx.runs.saved import open_model
from tests.simulated import on_devices
from tests.tasks.test_tools import Ledger, add, tool

SMALL = {"prompts_per_step": 3, "group_size": 2, "eval_samples": 1, "eval_prompts": 3, "layers": 1, "quiet": True}
ROWS = [{"prompt": [{"role": "user", "content": f"{n}+1?"}], "answer": str(n + 1), "start": n} for n in range(30)]
TOOL_FILE = '''
def double(n: int) -> int:
    """Doubles.

    Args:
        n: A number.
    """
    return 2 * n
'''


@tool
async def subtract(a: int, b: int) -> int:
    return a - b


class Dial:
    """It draws its own problem, so it needs no data."""

    def reset(self, **_):
        self.at, self.goal = 0, random.randrange(1000)
        return f"Turn the dial to {self.goal}."

    @tool
    def turn(self, by: int) -> int:
        self.at += by
        return self.at

    async def get_reward(self):
        return self.goal / 1000


def length(completions, **_):
    return [len(str(messages)) % 5 for messages in completions]


def setup_of(algorithm="grpo", **options):
    return set_up(algorithm, options, open_model("tiny"), Display(quiet=True))


def without_times(run):
    return rlx.results(run).filter(regex="^(?!run$|.*(time|second))")


@pytest.mark.slow
def test_an_environment_needs_no_data_and_its_run_resumes_bit_for_bit(tmp_path):
    seen = []

    def watching(prompts, completions, environments, **_):
        seen.extend(zip(prompts, completions, [x.goal for x in environments], strict=True))
        return length(completions)

    options = {
        "environment_factory": Dial,
        "tools": [add, subtract],
        "reward": watching,
        "reward_weights": [2],
        **SMALL,
    }
    options |= {"max_new_tokens": 6, "chat_template_kwargs": {"enable_thinking": False}}
    unbroken = rlx.train("hcapo", out=tmp_path / "unbroken", steps=3, **options)
    assert all(prompt == [{"role": "user", "content": f"Turn the dial to {goal}."}] for prompt, _, goal in seen)
    assert all(messages[0]["role"] == "assistant" for _, messages, _ in seen)
    metrics = rlx.results(unbroken)
    assert list(metrics["reward"]) == pytest.approx(2 * metrics["rewards/watching/mean"] + metrics["rewards/Dial/mean"])
    assert (
        metrics["rewards/Dial/mean"].nunique() == 3 and metrics["sampling/sampling_logp_difference/mean"].max() < 1e-4
    )
    assert (unbroken.summary["final"]["n"], unbroken.summary["data"]["tools"]) == (3, ["add", "subtract", "turn"])

    for steps in (1, 3):
        resumed = rlx.train("hcapo", out=tmp_path / "resumed", steps=steps, resume=True, **options)
    pandas.testing.assert_frame_equal(*(without_times(x).dropna(axis=1) for x in (resumed, unbroken)), check_exact=True)
    with pytest.raises(rlx.UserError, match="--tools was"):
        rlx.train("hcapo", out=tmp_path / "resumed", resume=True, **options | {"tools": [add]})


@pytest.mark.slow
def test_tools_from_a_file_stay_with_their_run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(TOOL_FILE)
    Path("rows.jsonl").write_text("".join(json.dumps({"question": f"{n}?", "answer": n}) + "\n" for n in range(30)))
    command = (
        "train dr-grpo --data rows.jsonl --tools mine.py:double calculator --max-new-tokens 4 --layers 1 --steps 1"
    )
    assert main([*command.split(), "--prompts-per-step", "2", "--eval-samples", "1", "--out", "run", "--quiet"]) == 0
    capfd.readouterr()
    assert main(["eval", "run", "--samples", "1", "--json"]) == 0
    evaluated, summary = json.loads(capfd.readouterr().out), json.loads(Path("run/summary.json").read_text())
    assert evaluated == summary["final"] | {"too_long": 0, "step": 1} and "tools/call_frequency" in evaluated
    assert main(["train", "rloo", "--model", "run", "--dry-run"]) == 0
    assert "tool: double(n: integer) Doubles.\ntool: calculator(" in capfd.readouterr().out

    assert "tools=[calculator, double]" in (rlx.export("run", "export") / "README.md").read_text()

    Path("mine.py").write_text(TOOL_FILE.replace("2 * n", "3 * n"))
    assert main(["train", "dr-grpo", "--out", "run", "--resume", "--steps", "2"]) == 2
    assert "the code of the tools has changed" in capfd.readouterr().err
    Path("mine.py").unlink()  # The run's copy is someone else's code until the user accepts it.
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert main(["eval", "run"]) == 2 and "rlx trust" in capfd.readouterr().err


def test_a_dry_run_shows_an_episode_and_the_tokens_that_are_trained_on(tmp_path, capfd):
    rlx.train("grpo", data=ROWS, tools=[add], dry_run=True, out=tmp_path)
    shown = capfd.readouterr().out.partition("tokens):\n")[2].partition("\n\nreward")[0]
    number = int(shown.partition("user: ")[2].partition("+")[0])
    assert shown.splitlines() == [
        f"--- {63 + len(str(number))} tokens, not trained on",
        *("tool: add(a: integer, b: integer) Does it.", f"user: {number}+1?", "assistant:"),
        *("--- 62 tokens, turn 1, trained on", '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call><|end|>'),
        *("--- 19 tokens, not trained on", "", "tool: 1", "assistant:"),
        *(f"--- {1 + len(str(number + 1))} tokens, turn 2, trained on", f"{number + 1}<|end|>"),
    ]


@pytest.mark.parametrize(
    ("rows", "problems"),
    [
        (ROWS, 30),
        ([{"prompt": "Go.", "start": n // 2} for n in range(60)], 30),  # A row's copy stays on its side.
        ([{"id": n, "prompt": f"{n // 2}?", "start": 0} for n in range(60)], 30),
        ([{"start": 1, "query": "Not a prompt."}, {"start": 2}], 1024),  # A row only asks for episodes.
    ],
)
def test_an_environments_rows_are_held_out_by_what_tells_them_apart(rows, problems, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    setup = setup_of(data=tmp_path / "rows.jsonl", environment_factory=Ledger)
    assert len(setup.record.trained) + len(setup.record.held_out) == problems and setup.data["held_out_in_train"] == 0
    assert setup.learner.step.grader.rewards.names == ["Ledger"]
    assert not any("Not a prompt" in setup.learner.prompts.text(n) for n in range(9))


def test_an_environments_held_out_file_is_keyed_as_its_training_file_is(tmp_path, capfd):
    for name, rows in (("train", ROWS * 2), ("eval", ROWS[:2] * 3)):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    setup = setup_of(data=tmp_path / "train.jsonl", eval_data=tmp_path / "eval.jsonl", environment_factory=Ledger)
    assert setup.data["repeats_left_out"] == 4


def test_with_tools_a_whole_chat_is_asked_without_its_calls_and_is_held_out_as_in_sft(tmp_path):
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]
    said = [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "9"}]
    chats = [{"messages": [*row["prompt"], *said, {"role": "assistant", "content": "9"}]} for row in ROWS]
    (file := tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    online = setup_of(data=file, tools=[add])
    assert all(len(row["prompt"]) == 1 and row["answer"] == "9" for row in online.learner.prompts.rows)
    assert online.record.held_out == setup_of("sft", data=file).record.held_out


@pytest.mark.parametrize("task", ["track", "route", "countdown", "brackets"])
def test_a_task_of_text_prompts_takes_tools(task, tmp_path, capfd):
    rlx.train("grpo", task=task, tools="calculator", max_new_tokens=200, dry_run=True, out=tmp_path)
    assert "turn 2, trained on" in capfd.readouterr().out


def test_options_reach_the_tools():
    options = {"max_tool_calling_iterations": 1, "tool_timeout": 2, "concurrent_tools": False, "tools": "calculator"}
    dialogue = setup_of(task="lookup", **options).learner.step.grader.dialogue
    tools = dialogue.environments
    assert (dialogue.max_turns, tools.timeout, tools.is_concurrent, tools.names) == (
        2,
        2,
        False,
        ["calculator", "lookup"],
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"task": "sort", "tools": "python"}, "allow it with --run-code"),
        ({"task": "sort", "tools": "calculater"}, "unknown tool 'calculater'"),
        ({"task": "sort", "tool_timeout": 3}, "--tool-timeout needs --tools"),
        ({"task": "key-door", "tools": "calculator"}, "has an environment of its own"),
        (
            {"environment_factory": type("Mute", (), {"reset": lambda self, **_: None}), "reward": length},
            "gives no prompt",
        ),
    ],
)
def test_options_that_do_not_fit_are_refused(options, cause):
    with pytest.raises(rlx.UserError, match=cause):
        setup_of(**options)


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_takes_tools(name, needed_by):
    assert setup_of(name, task="lookup", **needed_by(name)).learner.step.grader.dialogue.has_tools


class Echo:
    def reset(self, row):
        return row["prompt"]

    def step(self, action):
        return action[::-1][: len(action.encode()) % 4], len(action), len(action) == 2


def two_ways(out):
    """Three prompts, which two devices do not divide. And two members, which take a device each."""
    task = rlx.Task(*([{"prompt": "ab" * n} for n in part] for part in ((1, 2, 3), (4, 5, 6))), environment=Echo)
    options = {"task": task, "max_turns": 3, "max_turn_tokens": 3, "max_new_tokens": 20, "steps": 1, **SMALL}
    rlx.sweep("dr-grpo", seeds=2, out=out / "sweep", **options)
    runs = [rlx.train("dr-grpo", out=out / "alone", **options), *sorted((out / "sweep").glob("**/*seed=0"))]
    names = ["reward", "entropy", "episodes/mean_turns", "sampling/sampling_logp_difference/mean"]
    return [rlx.results(run)[names].iloc[-1].tolist() for run in runs]


@pytest.mark.processes
def test_each_device_keeps_the_cache_of_its_own_episodes(tmp_path):
    """Were a row to go on from another's cache, the trainer's log-probabilities would not be the sampler's."""
    alone, in_sweep = on_devices(2, two_ways, tmp_path)
    assert alone == pytest.approx(in_sweep, abs=1e-4) and alone[2] > 2 and alone[3] < 1e-4


def test_a_sweep_of_an_environment_takes_no_task(tmp_path, capfd):
    rlx.sweep("hcapo", environment_factory=Dial, seeds=1, dry_run=True, out=tmp_path / "sweep")
    assert "runs 1, still to train 1, warm starts 0" in capfd.readouterr().out  # A task would bring its warm start.
