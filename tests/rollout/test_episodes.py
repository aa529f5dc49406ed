"""Multi-turn rollouts: the tokens that episodes become, and a whole run on a user's environment."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import rlx
from rlx.api.setup import set_up
from rlx.cli import main
from rlx.data.prompts import PromptFormat
from rlx.generation.stopping import Stopping
from rlx.io.console import Display
from rlx.models.tokenizer import byte_tokenizer
from rlx.rollout.dialogue import Dialogue
from rlx.runs.saved import open_model
from rlx.tasks.environment import (
    Episode,
    TextEnvironments,
    Turn,
    start_episode,
    success,
    take_action,
    with_first_prompt,
)
from tests.scripted import scripted

END = 256
EXAMPLE = Path(__file__).parents[2] / "examples" / "own_environment.py"


class Counter:
    """Ends at `q`, and otherwise says how many turns it has had."""

    turns = 0

    def reset(self, row):
        return "go"

    def step(self, action):
        self.turns += 1
        return ("bye", 2, True) if action == "q" else (str(self.turns), -1, False)


def dialogue_of(**changes):
    tokenizer, limits = byte_tokenizer(), (3, 3, 10)
    stopping = Stopping.build(tokenizer, 257)
    plain = Dialogue(
        TextEnvironments(Counter()), tokenizer, PromptFormat(False), stopping, *limits, "{outcome}|{prompt}"
    )
    return dataclasses.replace(plain, **changes)


def replayed(dialogue, actions):
    return dialogue.replay([{"prompt": "go"}], [actions], [""])[0]


def hindsight(dialogue, episode):
    return bytes(dialogue.hindsight_ids([episode])[0]).decode()


def test_episodes_end_at_their_own_turns_and_only_actions_are_in_the_mask():
    """They quit at once, quit later, run out of turns, and run out of tokens in an action."""
    dialogue = dialogue_of()
    found, played, read = scripted(dialogue, [{"prompt": "go"}], [["q"], ["a", "q"], ["a", "b", "c"], ["xyz"] * 3])
    assert read == ["goq<|end|>", "goa<|end|>1q<|end|>", "goa<|end|>1b<|end|>2c<|end|>", "goxyz1xyz2xy"]
    assert ["".join(map(str, row)) for row in found.turns[0, 0]] == [
        *("1100000000", "1102200000", "1102203300", "1110222033")
    ]
    assert found.tokens[0, 0, 1].tolist() == [ord("a"), END, ord("1"), ord("q"), END, 0, 0, 0, 0, 0]
    np.testing.assert_array_equal(found.logprobs, np.where(found.turns > 0, -found.tokens, 0))
    assert found.truncated.tolist() == [[[False, False, False, True]]]
    assert found.has_cut_turn.tolist() == [[[False, False, False, True]]]
    columns = [episode.columns for episode in played]
    assert [c["turn_rewards"] for c in columns] == [[2], [-1, 2], [-1, -1, -1], [-1, -1]]
    assert success(*([c[name] for c in columns] for name in ("turn_rewards", "done"))) == [1, 1, 0, 0]
    assert (played[1].text, hindsight(dialogue, played[1])) == ("a [1] q [bye]", "bye|go")


def test_in_a_chat_an_episode_is_what_the_template_writes():
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|end|>\n{% endfor %}<assistant>"
    tokenizer = dataclasses.replace(byte_tokenizer(), chat_template=template)
    episode = replayed(dialogue_of(tokenizer=tokenizer, form=PromptFormat(True), max_tokens=99), ["a", "q"])
    assert [episode.tokens] == tokenizer.encode(["a<|end|>\n<user>1<|end|>\n<assistant>q<|end|>"])
    assert [token for token, turn in zip(episode.tokens, episode.turn_of_token, strict=True) if turn] == [
        97,
        END,
        113,
        END,
    ]


def test_an_environment_may_build_on_a_rows_own_prompt():
    wraps = type("Wraps", (Counter,), {"reset": lambda self, row: f"Solve: {row['prompt']}"})
    row = with_first_prompt(wraps, {"prompt": "1+1"})
    assert (row["prompt"], type(start_episode(wraps, row))) == ("Solve: 1+1", wraps)


def test_a_long_outcome_keeps_its_beginning_and_fits():
    dialogue, episode = dialogue_of(), Episode({"prompt": "go"}, turns=[Turn("a", "won" + "." * 500, 1, True)])
    prompt = hindsight(dialogue, episode)
    assert prompt == "won" + "." * 125 + "|go" and len(prompt) <= 2 + dialogue.hindsight_tokens


def test_a_demonstration_that_the_sampler_could_not_write_counts_as_cut():
    assert [replayed(dialogue_of(), [action]).truncated for action in ("ab", "abc")] == [False, True]
    with pytest.raises(rlx.UserError, match="a list of actions"):
        replayed(dialogue_of(), "a")


@pytest.mark.parametrize(
    ("method", "body", "cause"),
    [
        ("reset", lambda self, row: None, "must return the prompt as text"),
        ("reset", lambda self, row: "other", "put a seed in the row"),
        ("step", lambda self, action: ("seen", 1, False, False, {}), "must return .text, a finite reward, done."),
        ("step", lambda self, action: ("seen", float("nan"), False), "must return"),
        ("step", lambda self, action: 1 / 0, r"step\('a'\) raised ZeroDivisionError at .* for the prompt 'go'"),
    ],
)
def test_a_faulty_environment_is_named(method, body, cause):
    with pytest.raises(rlx.UserError, match=cause):
        take_action(start_episode(type("Faulty", (Counter,), {method: body}), {"prompt": "go"}), "a", {"prompt": "go"})


@pytest.mark.parametrize(
    ("algorithm", "options", "cause"),
    [
        ("hcapo", {"task": "sort"}, "needs tools, or a task with an environment"),
        ("grpo", {"task": "sort", "max_turns": 2}, "--max-turns needs tools, or a task with an environment"),
        ("grpo", {"task": "key-door", "supervision": "process"}, "one turn"),
        ("hcapo", {"task": "key-door", "hindsight_template": "{outcome}"}, "must hold {prompt}"),
    ],
)
def test_options_that_do_not_fit_are_refused(algorithm, options, cause):
    with pytest.raises(rlx.UserError, match=cause):
        set_up(algorithm, {"difficulty": 3, **options}, open_model("tiny"), Display(quiet=True))


def test_a_users_environment_trains_and_shows_its_credit(one_layer, tmp_path, capfd):
    options = {"task": f"{EXAMPLE}:guessing", "largest": 3, "max_turns": 2, "max_turn_tokens": 2, "max_new_tokens": 6}
    options |= {
        "prompts_per_step": 2,
        "group_size": 8,
        "warm_start_steps": 30,
        "hindsight_template": "{outcome}{prompt}",
    }
    run = rlx.train("hcapo", out=tmp_path, steps=2, eval_samples=4, dtype="float32", quiet=True, **options)
    metrics, final = rlx.results(run), run.summary["final"]
    assert (metrics["kl"][0], metrics["hindsight/ratio_spread"].min() > 0) == (pytest.approx(0, abs=1e-9), True)
    assert 0 < final["pass@1"] == final["rewards/success/mean"] and 1 < final["episodes/mean_turns"] <= 2
    assert main(["credit", str(tmp_path), "--json"]) == 0
    shown = json.loads(capfd.readouterr().out)
    assert (shown["success"], [turn["reward"] for turn in shown["turns"]]) == (True, [0, 1])
    assert shown["turns"][1]["value"] == pytest.approx(shown["turns"][1]["ratio"])  # The last turn's Q is rho R.


def test_turns_that_are_cut_off_are_counted_in_training_and_evaluation(one_layer, tmp_path, capsys):
    """A turn of one token is cut unless that is the end token, which random weights draw once in 257 times."""
    task = rlx.Task([{"n": 0}], [{"n": 1}], environment=Counter, defaults={"max_turns": 2, "max_turn_tokens": 1})
    sizes = {"prompts_per_step": 1, "group_size": 2, "eval_samples": 2, "max_new_tokens": 8}
    run = rlx.train("dr-grpo", task=task, out=tmp_path, steps=1, **sizes)
    for found in (rlx.results(run).iloc[-1], run.summary["final"]):
        names = ("completions/clipped_ratio", "episodes/cut_turn_ratio", "episodes/out_of_tokens_ratio")
        assert [found[name] for name in names] == [1, 1, 0]
    assert "Try a larger --max-turn-tokens, or" in capsys.readouterr().err


@pytest.mark.learning
def test_the_trainer_scores_the_tokens_as_the_sampler_did_across_turns(one_layer, tmp_path):
    options = {"task": "key-door", "difficulty": 3, "warm_start_steps": 5, "prompts_per_step": 2, "dtype": "float32"}
    metrics = rlx.results(rlx.train("grpo", out=tmp_path, steps=2, eval_samples=1, quiet=True, **options))
    assert metrics["sampling/sampling_logp_difference/mean"].max() < 1e-4 < metrics["episodes/mean_turns"].min() - 2
