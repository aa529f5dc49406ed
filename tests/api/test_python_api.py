import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import rlx
from rlx.config.code_hash import code_hash
from rlx.generation.engine import Completions, generate
from rlx.generation.stopping import Stopping
from rlx.models.tokenizer import Tokenizer
from rlx.online import step
from rlx.online.update import Updater
from rlx.rewards.components import Rewards
from rlx.rollout.grading import Grader

pytestmark = pytest.mark.usefixtures("one_layer")

LLAMA = Path(__file__).parents[1] / "models" / "fixtures" / "llama"


def test_a_users_task_trains_on_the_sampled_tokens_with_one_trace(tmp_path, monkeypatch):
    """Prompts of 5, 7 and 6 tokens, one a step. A random model's bytes do not survive decoding."""
    traces, scored, trained = [], [], []

    def reward(completion_ids, **_):
        scored.append(completion_ids)
        return [sum(ids) % 5 for ids in completion_ids]

    def sample(*arguments, real=generate):
        traces.append("sampler")
        return real(*arguments)

    def update(self, *arguments, real=Updater.update_policy):
        traces.append("update")
        state, metrics = real(self, *arguments)
        return state, {**metrics, "token_sum": arguments[2].rollout.tokens.sum()}

    monkeypatch.setattr(step, "generate", sample)
    monkeypatch.setattr(Updater, "update_policy", update)
    task = rlx.Task(
        [{"prompt": "x" * n} for n in (5, 7, 6)], [{"prompt": "y"}], [reward], defaults={"max_new_tokens": 4}
    )
    monkeypatch.chdir(tmp_path)
    run = rlx.train(rlx.recipes.grpo(kl_coef=0), task=task, steps=6, prompts_per_step=1, quiet=True)
    trained = rlx.results(run)["token_sum"].tolist()
    assert traces == ["sampler", "update"]
    assert trained == [sum(map(sum, ids)) for ids in scored[1:-1]]
    assert len(set(trained)) == 6
    assert rlx.results("runs")["run"].tolist() == [run.path.name] * 6
    assert not (run.path / "checkpoints" / "frozen").exists()
    with pytest.raises(rlx.UserError, match="passed as a Python object"):
        rlx.load(run).evaluate()


def test_rewards_get_the_sampled_ids_and_not_those_of_the_text():
    core = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 3, "b": 4, "ab": 5}, [("a", "b")]))
    core.decoder = tokenizers.decoders.Fuse()
    tokenizer = Tokenizer(core.to_str(), end_ids=[])
    grader = Grader(
        tokenizer, Stopping.build(tokenizer, 6), Rewards([lambda completion_ids: completion_ids[0][-1:]], "")
    )
    completions = Completions(np.array([[[3, 4]]]), np.ones((1, 1, 2), bool), None, None, None)
    (rewards, _), texts = grader.on_host([{"prompt": "a"}], completions)
    assert (rewards.item(), texts) == (4, ["ab"])


def test_a_step_reward_lands_on_the_token_that_ends_its_step():
    """The tokens are `ab`, `a`, `b` and the end, and the last step ends with the text."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(["<end>"])
    tokenizer, steps = Tokenizer(core.to_str(), end_ids=[3]), [(1, 0.5), (2, 1), (3, 2), (4, 3)]
    rewards = Rewards([lambda completions: [0]], "", step_function=lambda completions: [steps])
    completions = Completions(np.array([[[2, 0, 1, 3, 0]]]), np.arange(5)[None, None] < 4, None, None, None)
    scores, _ = Grader(tokenizer, Stopping.build(tokenizer, 4), rewards).on_host([{"prompt": "a"}], completions, True)
    np.testing.assert_array_equal(scores.step_rewards.ravel(), [1.5, 2, np.nan, 3, np.nan])
    steps.append(1.0)
    with pytest.raises(rlx.UserError, match="pairs for each completion"):
        rewards.score_steps([{"prompt": "a"}], ["abab"], [[2]], ["line 1"])


def test_evaluation_scores_every_row_once_whatever_the_batches(tmp_path, monkeypatch):
    data = tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps({"prompt": f"p{n}", "right": n == 4}) + "\n" for n in range(5)))
    drawn = []

    def told(right, completion_ids):
        drawn.extend(completion_ids)
        return right

    options = {"data": data, "reward": told, "samples": 1, "max_new_tokens": 2, "dtype": "float32"}
    model = rlx.load(LLAMA)
    whole = model.evaluate(**options)
    monkeypatch.setattr("rlx.generation.sampler._MAX_ROWS", 8)  # Four prompts a batch.
    assert model.evaluate(**options) == whole
    assert (whole["n"], whole["pass@1"], whole["pass@1_stderr"]) == pytest.approx((5, 0.2, 0.2))
    assert drawn[:10] == drawn[10:]


OFFSET = 0


class Scaled:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, completions):
        return [self.scale + OFFSET]


def test_the_hash_of_an_object_follows_its_code_and_constants(monkeypatch):
    def reward_with(bonus):
        calls = []

        def reward(completions):
            calls.append(completions)
            return [bonus]

        return reward

    used = reward_with(1)
    used(["a"])
    hashes = [code_hash(function, {}) for function in (reward_with(1), used, reward_with(2), reward_with)]
    assert hashes[0] == hashes[1]
    assert len(set(hashes)) == 3
    assert code_hash(Scaled(1), {}) != code_hash(Scaled(2), {})
    before = code_hash(Scaled(1), {})
    monkeypatch.setitem(globals(), "OFFSET", 1)
    assert code_hash(Scaled(1), {}) != before
    assert code_hash(rlx.recipes.grpo(0.1), {}) != code_hash(rlx.recipes.grpo(0.2), {})
