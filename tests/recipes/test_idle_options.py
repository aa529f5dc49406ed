"""An option that cannot act draws a warning that says what would make it act, and advice never names one."""

import re
from typing import Annotated

import jax
import numpy as np
import pytest

import rlx
from rlx import recipes
from rlx.api.setup import set_up
from rlx.io.console import Display
from rlx.recipes import Tokens
from rlx.recipes.declare import PUBLISHED
from rlx.runs.saved import open_model

ROWS = [{"prompt": f"{n}="} for n in range(8)]
TASK = rlx.Task(ROWS[2:], ROWS[:2], [lambda completions, **_: [len(text) for text in completions]])
DOOR = {"task": "key-door", "difficulty": 3}
ONCE = {"minibatches": 1, "epochs": 1}


def setup_of(algorithm, **options):
    options = {"task": TASK, "max_new_tokens": 64} | options
    return set_up(algorithm, options, open_model("tiny"), Display())


@pytest.mark.parametrize(
    ("algorithm", "option", "idle", "acting", "remedy"),
    [
        ("grpo", {"clip_high": 0.28}, {}, {"minibatches": 2}, "--minibatches"),
        ("dr-grpo", {"clip_low": 0.1}, {}, {"epochs": 2}, "--epochs"),
        ("gspo", {"clip_low": 0.1}, ONCE, {}, "--minibatches"),
        ("cispo", {"max_weight": 2}, ONCE, {}, "--minibatches"),
        ("sapo", {"tau_neg": 2}, ONCE, {}, "--minibatches"),
        ("dppo", {"delta": 0.3}, ONCE, ONCE | {"staleness": 1, "correction": "mask"}, "--staleness"),
        ("score-centering", {"min_weight": 0}, ONCE, ONCE | {"staleness": 1}, "--minibatches"),
        ("kl-cov", {"cov_coef": 2}, ONCE, {}, "--minibatches"),
        ("kl-cov", {"cov_share": 0.1}, {"cov_coef": 0}, {}, "--cov-coef"),
        ("maxrl", {"reward_weights": 2}, {}, {"reward_weights": 1}, "divided by its mean"),
        ("ppo", {"value_clip": 0.5}, ONCE, {}, "--epochs"),
        ("ppo", {"kl_horizon": 9}, {"kl_target": 0}, {}, "--kl-target"),
        ("ppo", {"kl_target": 9}, {"kl_coef": 0}, {}, "--kl-coef"),
        ("grpo", {"reset_reference_every": 50}, {"steps": 50}, {}, "--steps"),
        ("grpo", {"kl_coef": 0.1}, {"reset_reference_every": 1}, {}, "--reset-reference-every"),
        ("dapo", {"max_rounds": 9}, {"dynamic_sampling": False}, {}, "--dynamic-sampling"),
        ("dapo", {"reward_weights": 2}, {"soft_overlong": 0}, {}, "several rewards"),
        ("vapo", {"lam": 0.5}, {}, {"lam_alpha": 0}, "--lam-alpha is 0"),
        ("vapo", {"lam_alpha": 0.05}, {"max_new_tokens": 20}, {"max_new_tokens": 21}, "--lam-alpha 1 for 0.95"),
        ("ppo-hsc", {"kappa": 2}, {"bonus_weight": 0}, {}, "--bonus-weight"),
        ("ppo-hsc", {"fill_samples": 2}, {"fill_rollouts": 0}, {}, "--fill-rollouts"),
        ("ppo-hsc", {"library_prompts": 2}, {"library": "global"}, {}, "per-prompt"),
        ("hcapo", {"gamma": 0.5}, DOOR | {"omega": 0}, DOOR, "--omega"),
        ("hcapo", {"hindsight_temperature": 2}, DOOR | {"hindsight_clip": 0}, DOOR, "--hindsight-clip"),
        ("grpo", {"max_turn_tokens": 60}, DOOR | {"max_new_tokens": 50}, DOOR, "--max-new-tokens"),
    ],
)
def test_an_option_that_cannot_act_draws_a_warning(algorithm, option, idle, acting, remedy, capsys):
    setup_of(algorithm, **option | acting)
    assert "does nothing" not in capsys.readouterr().err
    setup_of(algorithm, **option, **idle)
    assert re.search(f"--{next(iter(option)).replace('_', '-')} does nothing .*{remedy}", capsys.readouterr().err)


@pytest.mark.parametrize("name", PUBLISHED)
def test_defaults_draw_no_warning_when_they_are_given_again_as_on_resuming(name, needed_by, capsys):
    config = set_up(name, DOOR | needed_by(name), open_model("tiny"), Display()).config
    set_up(name, {k: x for k, x in config.items() if x is not None}, open_model("tiny"), Display())
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("algorithm", "options", "words"),
    [
        ("dapo", {"prompts_per_step": 3}, "trust region does nothing: give a multiple of 4"),
        ("gspo", {"token_form": True}, "--token-form does nothing"),
        ("score-centering", {"staleness": 1, "correction": "mask"}, "give --correction none"),
        ("score-centering", {"top_p": 0.9}, "give --top-p 1"),
        ("clip-cov", {"cov_low": 5}, "unless --cov-low is below --cov-high"),
        ("vapo", {"max_new_tokens": 10}, "--lam-alpha 2 for 0.95"),
        ("mix", {"advantages": "vapo", "max_new_tokens": 10}, "lambda is 0"),
    ],
)
def test_a_method_whose_point_is_lost_says_so(algorithm, options, words, capsys):
    setup_of(algorithm, **options)
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(("name", "option"), [("grpo", "clip_high"), ("cispo", "max_weight"), ("sapo", "tau_neg")])
def test_where_every_ratio_is_one_a_trust_region_leaves_the_gradient_alone(name, option):
    logp, advantages = -np.ones((2, 1), np.float32), np.float32([[1], [-2]])

    def loss(x):
        return PUBLISHED[name](**{option: 3}).surrogate(Tokens(x, logp, None, advantages, logp < 0))[0].sum()

    np.testing.assert_allclose(jax.grad(loss)(logp), -advantages, rtol=1e-6)


@pytest.mark.parametrize(
    ("algorithm", "options", "named"),
    [
        ("grpo", {}, {"--kl-coef"}),
        ("grpo", {"epochs": 2}, {"--kl-coef", "--clip-high"}),
        ("rloo", {"epochs": 2}, {"--kl-coef"}),
        ("dr-grpo", {}, set()),
        ("ppo", {}, {"--kl-coef", "--clip-high", "--entropy-coef"}),
    ],
)
def test_advice_names_only_options_that_the_run_has_and_that_act(algorithm, options, named):
    (warning,) = setup_of(algorithm, **options).learner.advice([{"entropy": 0.001, "correct": 0.2}] * 5)
    assert set(re.findall(r"--[\w-]+", warning)) == {"--lr", "--temperature", *named}


def test_advice_on_ties_names_no_warm_start_without_demonstrations():
    tied = [{"frac_reward_zero_std": 1, "correct": 0}] * 5
    found = [setup_of("grpo", **options).learner.advice(tied)[0] for options in ({}, DOOR)]
    assert ["--warm-start-steps" in warning for warning in found] == [False, True]


def test_only_a_sequence_clip_is_held_to_the_share_in_gspos_paper():
    rows = [{"clip_ratio/region_mean": 0.39, "ratio/sequence_spread": 0.003}] * 5
    (warning,) = setup_of("gspo").learner.advice(rows)
    assert "39%" in warning and "--clip-low 0.00300 --clip-high 0.00400" in warning
    assert setup_of("gspo", clip_low=0.003, clip_high=0.004).learner.advice(rows) == []
    first_steps = [{"clip_ratio/region_mean": 0.37, "ratio/sequence_spread": 0.02}] * 5
    assert setup_of("gspo", **DOOR).learner.advice(first_steps) == []
    assert setup_of("dapo").learner.advice(rows) == []
    assert setup_of("gspo").learner.advice([row | {"clip_ratio/region_mean": 0.15} for row in rows]) == []


def test_a_clip_that_lasts_draws_its_warning_and_a_passing_one_none():
    advice, clipped = setup_of("dapo").learner.advice, [{"clip_ratio/region_mean": 0.7}] * 4
    (warning,) = advice([*clipped, clipped[0]])
    assert "most tokens are clipped" in warning and "--minibatches" in warning
    assert advice([{"clip_ratio/region_mean": 0.1}, *clipped]) == []


def test_answers_too_short_for_vapos_lambda_draw_the_alpha_that_suits_them():
    """1 - 1 / (2.5 x 8) is 0.95. Where the length limit is that short too, the run has said so at its start."""
    advice, short = setup_of("vapo").learner.advice, [{"gae/lambda": 0, "completions/mean_length": 8}] * 5
    (warning,) = advice(short)
    assert "--lam-alpha 2.50" in warning
    assert advice([{"gae/lambda": 0.9}] * 5) == setup_of("vapo", max_new_tokens=8).learner.advice(short) == []


def test_process_supervision_warns_of_reward_weights_that_were_changed(capsys):
    for weight in (1, 2):
        setup_of("grpo", task="grid", difficulty=3, supervision="process", reward_weights=weight)
        assert ("--reward-weights does nothing" in capsys.readouterr().err) == (weight == 2)


class Watchful(recipes.EntropyBonus):
    def option_warnings(self, run):
        return [f"{run['group_size']} completions are few"]

    def metric_warnings(self, run, recent):
        if recent.always("entropy", low=5):
            yield recent.warning("the policy is random", "patience", bonus="a lower --bonus", other="--other")


def watchful(bonus: Annotated[float, recipes.Idle(lambda run: run["steps"] == 0, "with no steps")] = 0.1):
    return recipes.grpo().replace(penalties=(Watchful(bonus),))


def test_a_users_option_and_part_give_warnings_of_their_own(capsys):
    rows = [{"entropy": 6}] * 5
    assert setup_of(watchful, bonus=1).learner.advice(rows) == [
        "the policy is random. Try a lower --bonus, or patience"
    ]
    shown = capsys.readouterr().err
    assert "8 completions are few" in shown and "does nothing" not in shown
    assert setup_of(watchful, bonus=1, steps=0).learner.advice(rows) == ["the policy is random. Try patience"]
    assert "--bonus does nothing with no steps" in capsys.readouterr().err
