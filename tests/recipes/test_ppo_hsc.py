"""The library and the bonus, on embeddings whose distances are known: unit vectors at given angles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlx import recipes
from rlx.recipes import Models, Sizes
from rlx.recipes.ppo_hsc.library import NOTHING, Library, Metric, Trajectories, offer

PLAIN = Metric(1e-4, centred=False)


def apart(degrees):
    return (1 - np.cos(np.radians(degrees))) / 2


def at_angles(degrees):
    return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], -1).astype(np.float32)


def answers(degrees, prompt=0):
    """Each is one token, which is its angle."""
    degrees = np.array(degrees)
    return Trajectories(np.full(degrees.shape, prompt), degrees[..., None], at_angles(degrees))


@jax.jit
def filled(library, owner, group, metric=PLAIN):
    return library.with_group(owner, group, metric)


def angles_on(library, owner=0):
    shelf = jax.jit(Library.members)(library, owner)
    return np.asarray(shelf.tokens)[np.asarray(shelf.present), 0].tolist()


@pytest.mark.parametrize(
    ("offered", "kept"),
    [
        ([0, 0, 90, 0], [0, 90]),
        ([0, 90, 91, 180], [0, 90, 180]),  # One degree is within the duplicate distance.
        ([0, 40, 180, 50], [0, 180, 50]),  # 40 and 50 tie, and 40 is nearer to its second neighbour.
        ([0, 50, 180, 40], [0, 50, 180]),  # The newcomer goes.
        ([0, 10, 100, 200], [0, 100, 200]),
    ],
)
def test_a_shelf_refuses_duplicates_and_evicts_the_most_crowded(offered, kept):
    assert angles_on(filled(Library.empty(2, 3, 1, 2), 0, answers(offered))) == kept


def test_of_two_that_tie_in_everything_the_younger_goes():
    assert jax.jit(offer)(answers([0]), answers(90), PLAIN, 0).tokens.tolist() == [[0]]


def test_the_library_is_bounded_however_many_prompts_come():
    library = Library.empty(2, 3, 1, 2)
    for prompt in (7, NOTHING, 8, 9, 7):  # The second group has no right answer, and takes no shelf.
        group = answers([10 * abs(prompt), 200, 200, 200], prompt)
        library = filled(library, abs(prompt), group)
    assert [angles_on(library, prompt) for prompt in (7, 8, 9)] == [[70, 200], [80, 200], []]


def test_centring_spreads_embeddings_that_share_a_large_part():
    each = answers([0, 120, 240])
    each = each._replace(embeddings=each.embeddings + 100)
    distance = jax.jit(lambda metric, each: metric(each, metric.centre(each, each))[0, 1])
    assert distance(PLAIN, each) < 1e-4
    assert distance(Metric(0, centred=True), each) == pytest.approx(apart(120), abs=1e-4)


class Encoder:
    """The state after a token points at that many degrees."""

    cache_shape = (1, 1, 1)

    def __call__(self, tokens, positions, attend, cache=None):
        return jnp.stack([jnp.cos(jnp.radians(tokens)), jnp.sin(jnp.radians(tokens))], -1), cache

    def output_matrix(self):
        return None


MODELS = Models(None, Encoder())


@jax.jit
def estimated(part, rollout, state):
    found = part(rollout, state, MODELS)
    return found._replace(metrics=dict(found.metrics), details={})


@pytest.fixture
def estimate(rollout_of):
    def run(degrees, right, known=(), drift=0.0, **options):
        """One step of one group. With a critic that says 0 and no whitening, an advantage is the whole reward."""
        part = recipes.ppo_hsc(**{"centre": False, "library_size": 3, "library_prompts": 2} | options).advantages
        part, tokens = part.replace(inner=recipes.GAE(whiten=False)), np.array(degrees)[None, :, None]
        rollout = rollout_of([right], tokens=tokens, values=0.0 * tokens, ref_logprobs=0.0 * tokens - drift)
        library = part.init(Sizes(2, 1))
        if known:
            library = filled(library, 0, answers(np.resize(known, 4), options.get("library") == "global" and 5))
        found = estimated(part, rollout, library)
        return np.ravel(found.advantages), found

    return run


def test_novelty_is_the_distance_to_the_nearest_right_answer_in_the_group_or_the_library(estimate):
    rewards, found = estimate([0, 90, 100, 200], [1, 1, 0, 1], known=[230], bonus_weight=0.5)
    bonuses = np.array([apart(90), apart(90), 0, apart(30)])
    np.testing.assert_allclose(rewards, [1, 1, 0, 1] + 0.5 * bonuses, atol=1e-6)
    assert found.metrics["hsc/bonus"] == pytest.approx(bonuses.mean())
    assert (angles_on(found.state), found.metrics["library/occupancy"]) == ([230, 0, 90], 1)


@pytest.mark.parametrize(
    ("options", "bonus"),
    [
        ({}, 1),  # There is nothing to compare it with.
        ({"drift": 0.5, "kappa": 2}, np.exp(-1)),
        ({"drift": -0.5}, 1),
        ({"drift": 0.25, "plausibility": "difference"}, 0.75),
        ({"known": [0]}, 0),  # The library has every solution.
        ({"known": [0], "novelty_against": "group"}, 1),
        ({"known": [60], "library": "global"}, 0.25),  # An answer to another prompt.
    ],
)
def test_a_wrong_answer_never_earns_the_bonus(estimate, options, bonus):
    rewards, _ = estimate([0, 180, 90, 270], [1, 0, 0, 0], bonus_weight=1, **options)
    np.testing.assert_allclose(rewards, [1 + bonus, 0, 0, 0], atol=1e-6)


def test_copies_in_a_group_earn_nothing_and_near_ones_are_stored_once(estimate):
    rewards, found = estimate([0, 0, 90, 110], [1, 1, 1, 1], bonus_weight=1, duplicate_distance=0.05)
    np.testing.assert_allclose(rewards - 1, [0, 0, apart(20), apart(20)], atol=1e-6)
    assert angles_on(found.state) == [0, 90]


def test_centring_does_not_part_two_rewordings_among_wrong_answers(estimate):
    rewards, found = estimate([0, 1, 120, 240], [1, 1, 0, 0], bonus_weight=1, centre=True)
    assert (rewards[:2].max() < 1.001, angles_on(found.state)) == (True, [0])


def test_at_bonus_weight_0_it_is_ppo(rollout_of):
    rng, shared = np.random.default_rng(0), {"kl_coef": 0.3, "lam": 0.5, "clip_low": 0.1, "clip_high": 0.4}
    hsc, ppo = recipes.ppo_hsc(0, library_size=3, library_prompts=2, **shared), recipes.ppo(kl_target=0, **shared)
    assert hsc.replace(advantages=ppo.advantages) == ppo
    fields = {name: rng.random((2, 4, 3), np.float32) for name in ("values", "ref_logprobs")}
    rollout = rollout_of(rng.integers(2, size=(2, 4)), 3, tokens=rng.integers(360, size=(2, 4, 3)), **fields)
    found = estimated(hsc.advantages, rollout, hsc.advantages.init(Sizes(2, 3)))
    expected = estimated(ppo.advantages, rollout, ())
    assert found.metrics["hsc/bonus"] > 0
    np.testing.assert_array_equal([found.advantages, found.returns], [expected.advantages, expected.returns])


def test_the_sizes_reach_the_library_and_its_filling():
    part = recipes.ppo_hsc(library_size=5, library_prompts=7, fill_samples=9, fill_rollouts=11).advantages
    assert (part.init(Sizes(2, 3)).shelves.tokens.shape, part.filling, part.metric.centred) == (
        (7, 5, 3),
        (9, 11),
        True,
    )


def test_kept_answers_are_listed_by_turn_without_empty_places():
    tokens = np.array([[[1, 2, NOTHING, 3], [NOTHING] * 4], [[4, NOTHING, NOTHING, NOTHING], [5, 6, 7, 8]]])
    shelves = Trajectories(np.array([[7, NOTHING], [0, 0]]), tokens, np.zeros((2, 2, 1)))
    assert Library(np.array([7, 0]), shelves).kept_answers() == [(7, [[1, 2], [3]]), (0, [[4]]), (0, [[5, 6, 7, 8]])]
