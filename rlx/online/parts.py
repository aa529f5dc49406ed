"""The kinds of part from which a recipe is made, with what each is given and returns.

Parts are pytree dataclasses. Their numbers are leaves, so runs that differ only in those share one
compiled program.
"""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
from flax import struct

from rlx.config.schema import Values
from rlx.models.base import LanguageModel
from rlx.rollout.rollout import Rollout

if TYPE_CHECKING:
    from rlx.online.advice import RecentSteps, ResolvedRun

Metrics = Mapping[str, jax.Array]
"""Arrays by the names under which they are logged, such as `{"kl": kl}`."""

NEEDS = ("reference", "teacher", "entropy", "vocabulary", "values", "columns", "step rewards", "turns", "hindsight")

EMPTY: Mapping[str, Any] = MappingProxyType({})


class Part(struct.PyTreeNode):
    """The base of a recipe's parts. Each subclass is a frozen dataclass, and is called under `jax.jit`.

    A field that is not a number must be declared with `flax.struct.field(pytree_node=False)`.
    """

    @property
    def needs(self) -> set[str]:
        """What the part reads, of the inputs that the trainer computes only when asked.

        They are "reference", "teacher", "entropy", a loss term's sum over the "vocabulary", "values", the data's
        "columns", "step rewards", and for episodes "turns" and "hindsight".
        """
        return set()

    @property
    def is_built_in(self) -> bool:
        """Whether its class, and every function that it holds, is rlx's own."""
        code = [type(self), *filter(callable, vars(self).values())]
        return all(getattr(each, "__module__", "").startswith("rlx.") for each in code)

    def option_warnings(self, run: "ResolvedRun") -> Iterable[str]:
        """Warn of options that defeat the part's purpose. It is called once, when a run is set up."""
        return ()

    def metric_warnings(self, run: "ResolvedRun", recent: "RecentSteps") -> Iterable[str]:
        """Warn of what the latest metrics show. It is called as a run trains, and each warning is shown once."""
        return ()

    def before_training(self, learner: Any, frozen: Any, state: Any, report: Any) -> Any:
        """Return the learner's state to start from, after any work on the host, such as sampling the first model.

        It is called after the warm start, outside `jax.jit`, with arrays whose first axis is a sweep's runs.
        """
        return state


class Keep(Part):
    """The part that chooses which groups to train on. New prompts are sampled until those fill the batch.

    Attributes:
        max_rounds: the most batches of prompts that a step samples. It then trains on the groups that it has.
    """

    max_rounds: int = struct.field(pytree_node=False)

    def __call__(self, rollout: Rollout) -> jax.Array:
        """Return booleans `[B]`, true for the groups to keep. Neither the reference nor the critic has run yet."""
        raise NotImplementedError


class Shaped(NamedTuple):
    """What a `Shaping` returns.

    Attributes:
        rollout: the rollout, with its new rewards or mask.
        state: the part's next state, with the shapes and dtypes that its `init` gave.
        metrics: scalars to log.
    """

    rollout: Rollout
    state: Any = ()
    metrics: Metrics = EMPTY


class Shaping(Part):
    """The part that changes a rollout's rewards, or its mask, before advantages are estimated.

    Attributes:
        adds_reward: false in a subclass that changes only the mask.
    """

    adds_reward: ClassVar[bool] = True

    def length_limit(self, task_defaults: Values) -> float:
        """Return the lowest `max_new_tokens` at which no length penalty reaches the task's right answers, or 0."""
        return 0

    def init(self) -> Any:
        """Return the part's first state, if it keeps one. That is checkpointed with the run."""
        return ()

    def __call__(self, rollout: Rollout, state: Any) -> Shaped:
        """Return the changed rollout. `Rollout.with_reward` and `Rollout.with_token_rewards` add to its rewards."""
        raise NotImplementedError


class Models(NamedTuple):
    """The models that an estimator may run, with `logprobs` or `hidden_states`.

    For example, `logprobs(models.policy, *rollout.sequences, microbatches=models.microbatches)` is `[B, G, T]`.

    Attributes:
        policy: the model that gave `rollout.logprobs`.
        reference: the reference model, or None unless a part needs "reference".
        microbatches: the pieces into which to split a pass through either, so that it fits in memory.
    """

    policy: LanguageModel
    reference: LanguageModel | None
    microbatches: int = 1


class Sizes(NamedTuple):
    """The sizes from which an estimator makes its first state.

    Attributes:
        width: the size of the model's hidden states.
        max_new_tokens: T, the length limit of a completion.
    """

    width: int
    max_new_tokens: int


class Estimate(NamedTuple):
    """What an `Estimator` returns.

    Attributes:
        advantages: `[B, G, T]`, or `[B, G, 1]` for one advantage a completion.
        state: the part's next state, with the shapes and dtypes that its `init` gave.
        metrics: scalars to log.
        returns: `[B, G, T]`, the critic's targets. Only a recipe with a critic needs them.
        details: more arrays, `[B, G, T]`, `[B, G, 1]`, `[B, G, K]`, `[B, G]` or `[B]`, which the loss gets as
            `Tokens.details`. `rlx credit` shows those that have a value for each token.
    """

    advantages: jax.Array
    state: Any = ()
    metrics: Metrics = EMPTY
    returns: jax.Array | None = None
    details: Metrics = EMPTY


class Estimator(Part):
    """The part that turns a whole rollout into advantages.

    Attributes:
        scales_each_reward: true in a subclass that normalises each reward alone, which undoes a shaping's weight.
    """

    scales_each_reward: ClassVar[bool] = False

    @property
    def smallest_group(self) -> int:
        """The smallest group size that it works with."""
        return 1

    def init(self, sizes: Sizes) -> Any:
        """Return the part's first state, if it keeps one. That is checkpointed with the run."""
        return ()

    def __call__(self, rollout: Rollout, state: Any, models: Models) -> Estimate:
        """Return the advantages of a rollout that every `Shaping` has been applied to."""
        raise NotImplementedError


class Tokens(NamedTuple):
    """What a loss term sees of a minibatch. B counts the minibatch's prompts, and masked log-probabilities are 0.

    Attributes:
        logp: `[B, G, T]`, under the policy being trained. The gradient flows through this, `entropy` and
            `vocabulary_sum` alone.
        old_logp: `[B, G, T]`, under the policy that sampled. With `--correction`, it is under the policy with which
            the step began, and the trainer applies the importance weights between the two.
        ref_logp: `[B, G, T]`, under the reference. None unless a part needs "reference".
        advantages: `[B, G, T]` or `[B, G, 1]`, as the estimator gave them.
        mask: `[B, G, T]`, true at the tokens that count.
        entropy: `[B, G, T]`, of the policy being trained. None unless a part needs "entropy".
        sampler_logp: `[B, G, T]`, exactly as the sampler gave them.
        teacher_logp: `[B, G, T]`, under the `--teacher`. None unless a part needs "teacher".
        ids: `[B, G, T]`, the token ids.
        step: the steps that the run has taken before this one.
        key: a random key, which differs for each term and each update, and follows from the run's seed.
        details: the estimator's `Estimate.details`.
        columns: each numeric column of the data, `[B]`. None unless a part needs "columns".
        vocabulary_sum: `[B, G, T]`, the sum of this term's `over_vocabulary`. It is 0 unless it needs "vocabulary".
    """

    logp: jax.Array
    old_logp: jax.Array
    ref_logp: jax.Array | None
    advantages: jax.Array
    mask: jax.Array
    entropy: jax.Array | None = None
    sampler_logp: Any = None
    teacher_logp: jax.Array | None = None
    ids: Any = None
    step: Any = None
    key: Any = None
    details: Metrics = EMPTY
    columns: Metrics | None = None
    vocabulary_sum: Any = 0.0


class LossTerm(Part):
    """A part of the loss: the surrogate, or a penalty. It sees the whole minibatch, on any number of devices."""

    @property
    def compares_completions(self) -> bool:
        """Whether it may take a statistic of the minibatch, such as a quantile. Any code of your own is taken to."""
        return not self.is_built_in

    def weights(self, minibatch: Rollout, recipe_weights: jax.Array) -> jax.Array:
        """Return each token's weight in this term, `[B, G, T]`. By default these are the recipe's weights."""
        return recipe_weights

    def over_vocabulary(self, logp: jax.Array, old_logp: jax.Array) -> jax.Array:
        """Return a value for each token that could have been drawn, in a term that needs "vocabulary".

        The arguments and the result are `[N, vocabulary]`, for a few positions at a time. The policies are those of
        `Tokens.logp` and `Tokens.old_logp`, and the term gets each position's sum as `Tokens.vocabulary_sum`.
        """
        raise NotImplementedError

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, Metrics]:
        """Return each token's loss `[B, G, T]`, and metrics of each token, which are logged as their means."""
        raise NotImplementedError
