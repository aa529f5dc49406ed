"""A user's faulty part is refused by name before a run, and where the run's sizes would hide the fault."""

import jax.numpy as jnp
import pytest

import rlx
from rlx.api.setup import set_up
from rlx.io.console import Display
from rlx.online.part_checks import check_shapes
from rlx.recipes import Estimate, Estimator, Keep, LossTerm, Shaped, Shaping, grpo, ppo
from rlx.recipes.declare import PUBLISHED
from rlx.runs.saved import open_model

ROWS = [{"prompt": f"{n}="} for n in range(8)]
TASK = rlx.Task(ROWS[2:], ROWS[:2], [lambda completions, **_: [len(text) for text in completions]])
EQUAL = {"task": TASK, "prompts_per_step": 4, "group_size": 4, "max_new_tokens": 4}


def part(kind, call, *fields, **more):
    return type("Mine", (kind,), {"__call__": lambda self, *inputs: call(*inputs), **more})(*fields)


def estimator(call, **more):
    return grpo().replace(advantages=part(Estimator, lambda rollout, state, _: call(rollout), **more))


def term(call, **more):
    return grpo(kl_coef=0).replace(penalties=(part(LossTerm, call, **more),))


def shaping(call, **more):
    return grpo().replace(shaping=(part(Shaping, lambda rollout, _: call(rollout), **more),))


def keep(call, **more):
    return grpo().replace(keep=part(Keep, call, 2, **more))


def plain(rollout):
    return Estimate(rollout.total_reward[..., None])


FAULTS = [
    (estimator(lambda r: Estimate(r.total_reward)), r"advantages as \[B, G, T\] or \[B, G, 1\], not of shape \[4, 4\]"),
    (estimator(lambda r: Estimate(r.total_reward.T[..., None])), "advantages as .* would hide that"),
    (estimator(lambda r: Estimate(r.total_reward * r.mask)), "raised .*test_part_checks.py.* would hide that"),
    (estimator(lambda r: Estimate((r.total_reward - r.total_reward.mean(1))[..., None])), "would hide that"),
    (estimator(lambda r: r.total_reward[..., None]), "must return Estimate"),
    (estimator(lambda r: plain(r)._replace(metrics={"m": r.lengths})), "metric m as a scalar"),
    (estimator(lambda r: plain(r)._replace(state=0.5), init=lambda self, sizes: 0), r"init, int32\[\], not float32"),
    (estimator(plain, needs={"refrence"}), r"needs 'refrence' \(did you mean reference\?\)"),
    (estimator(plain, needs="reference"), "needs must be a set"),
    (estimator(plain, needs=lambda self: {"reference"}), "needs must be a set"),
    (ppo().replace(advantages=estimator(plain, needs={"values"}).advantages), "returns as .* not None"),
    (term(lambda t: (t.logp.sum(-1), {})), "loss as"),
    (term(lambda t: (t.logp * t.advantages[..., 0], {})), "would hide that"),
    (term(lambda t: (t.logp, {"m": t.logp.mean(-1)})), "metric m as"),
    (term(lambda t: t.logp), "must return a pair"),
    (term(lambda t: (t.logp, {}), weights=lambda self, batch, _: batch.correct), "weights as"),
    (term(lambda t: (t.logp - t.ref_logp, {}), need={"reference"}), "None unless `needs` asks"),
    (term(lambda t: (t.logp, {}), needs={"Entropy"}), "did you mean entropy"),
    (term(lambda t: (t.logp if t.logp.sum() > 0 else 0, {})), "TracerBoolConversionError"),
    (shaping(lambda r: Shaped(r.with_token_rewards(r.total_reward))), "would hide that"),
    (shaping(lambda r: Shaped(r.with_reward(r.lengths.mean(-1)))), "would hide that"),
    (shaping(lambda r: Shaped(r.replace(mask=r.truncated))), "mask as"),
    (shaping(lambda r: r), "must return Shaped"),
    (shaping(Shaped, needs={"step_rewards"}), "did you mean step rewards"),
    (keep(lambda r: r.correct.any(0)), r"flags as \[B\].* would hide that"),
    (keep(lambda r: r.correct.sum(-1)), "as booleans"),
    (keep(lambda r: r.correct.any(-1), needs={"value"}), "did you mean values"),
    (keep(lambda r: r.correct.any(-1), needs={"values"}), "only after the groups are chosen"),
    (term(lambda t: (t.logp, {}), __annotations__={"mode": str}, mode="sum"), "pytree_node=False"),
]


@pytest.mark.parametrize(("recipe", "cause"), FAULTS, ids=range(len(FAULTS)))
def test_a_dry_run_refuses_a_faulty_part_by_name(recipe, cause):
    with pytest.raises(rlx.UserError, match=f"^Mine.*{cause}"):
        rlx.train(recipe, dry_run=True, quiet=True, **EQUAL)


def test_a_minibatch_that_is_as_large_as_a_group_hides_nothing():
    sizes = {"prompts_per_step": 8, "minibatches": 2, "max_new_tokens": 5}
    with pytest.raises(rlx.UserError, match="would hide that"):
        rlx.train(term(lambda t: (t.logp.swapaxes(0, 1), {})), dry_run=True, quiet=True, **EQUAL | sizes)


def test_a_part_in_the_wrong_place_is_refused():
    with pytest.raises(rlx.UserError, match="penalties takes an instance of LossTerm, not KLReward"):
        rlx.train(grpo().replace(penalties=(rlx.recipes.KLReward(0.1),)), dry_run=True, quiet=True, **EQUAL)


@pytest.mark.parametrize(
    "recipe",
    [
        estimator(lambda r: Estimate((r.total_reward @ jnp.eye(4))[..., None])),
        term(lambda t: (t.logp * jnp.arange(4), {"q": jnp.quantile(t.logp, 0.5)})),
    ],
    ids=["a group of 4", "4 tokens"],
)
def test_a_part_that_is_written_for_one_size_passes(recipe, capsys):
    rlx.train(recipe, dry_run=True, quiet=True, **EQUAL)
    assert "Nothing was trained" in capsys.readouterr().out


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_published_recipes_pass_the_check_that_they_skip(name, one_layer, needed_by):
    options = {"task": "key-door", "difficulty": 3, "lora_rank": 2} if name == "hcapo" else EQUAL | needed_by(name)
    assert check_shapes(set_up(name, options, open_model("tiny"), Display(quiet=True)).learner) is None


def test_any_part_may_ask_for_step_rewards():
    recipe = shaping(lambda r: Shaped(r.with_token_rewards(jnp.nan_to_num(r.step_rewards))), needs={"step rewards"})
    setup = set_up(recipe, {"task": "grid", "difficulty": 3}, open_model("tiny"), Display(quiet=True))
    assert setup.config["step_reward"] == "nearer_moves"
