"""Score sampled tokens: on the host for any reward, or inside a compiled step for Verifiers."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rlx.data.rows import Row, row_location
from rlx.generation.engine import Completions
from rlx.generation.stopping import Stopping
from rlx.models.tokenizer import Tokenizer
from rlx.parallel import hosts
from rlx.rewards.components import Rewards
from rlx.rewards.keywords import TrainerState
from rlx.rewards.signatures import KINDS
from rlx.rewards.verifier import END, Verifier
from rlx.rollout.dialogue import Dialogue
from rlx.rollout.results import Diversity
from rlx.tasks.environment import Episode


class Scores(NamedTuple):
    rewards: Any  # [B, G, K], as the functions gave them.
    step_rewards: Any = None  # [B, G, T]


@dataclasses.dataclass(frozen=True)
class Grader:
    """All that turns sampled tokens into texts and rewards."""

    tokenizer: Tokenizer
    stopping: Stopping
    rewards: Rewards
    dialogue: Dialogue | None = None  # For a task with an environment.
    diversity: Diversity = dataclasses.field(default_factory=lambda: Diversity(KINDS["text"], None))

    @property
    def compiles(self) -> bool:
        """Whether the tokens are the very bytes that the rewards read, and the rewards are all JAX."""
        all_in_jax = all(isinstance(function, Verifier) for function in self.rewards.functions)
        return (
            all_in_jax
            and self.dialogue is None
            and self.rewards.step_function is None
            and self.tokenizer.ids_are_bytes
            and not self.stopping.strings
        )

    def on_host(
        self,
        rows: list[Row],
        completions: Completions,
        steps: bool = False,
        state: TrainerState | None = None,
        episodes: Sequence[Episode] | None = None,
    ) -> tuple[Scores, list[str]]:
        """Score the completions of B rows, and with `steps` their steps too. Return the scores and the B x G texts."""
        batch, group, length = completions.tokens.shape
        ids, each = _ids(completions), [row for row in rows for _ in range(group)]
        places = list(map(row_location, each))
        said: Sequence[Any]
        if episodes is None:
            said = texts = self.texts(completions)
        else:
            said, texts = [one.completion for one in episodes], [one.text for one in episodes]
            each = [{**one.row, **one.columns} for one in episodes]
        # In one process only: a reward may cost money, and may not give the same answer twice.
        rewards = hosts.on_writer(lambda: self.rewards.score(each, places, said, ids, state).tolist())
        scores = Scores(np.array(rewards, np.float32).reshape(batch, group, -1))
        if steps and self.rewards.step_function is not None:
            by_token = np.full((len(ids), length), np.nan, np.float32)
            step_scores = hosts.on_writer(lambda: self.rewards.score_steps(each, texts, ids, places, state))
            for row, pairs in enumerate(step_scores):
                for end, reward in pairs:
                    at = self._token_at(ids[row], end) if end < len(texts[row]) else len(ids[row]) - 1
                    by_token[row, at] = np.nansum([by_token[row, at], reward])
            scores = scores._replace(step_rewards=by_token.reshape(batch, group, length))
        for episode in episodes or ():
            episode.awaits_score = False
        return scores, texts

    def texts(self, completions: Completions) -> list[str]:
        return [self.stopping.trim(text) for text in self.tokenizer.decode(_ids(completions))]

    def _token_at(self, ids: list[int], characters: int) -> int:
        """Find the token with which the text reaches that many characters."""
        return bisect.bisect_left(
            range(len(ids)), characters, key=lambda n: len(self.tokenizer.decode([ids[: n + 1]])[0])
        )

    def compiled(self, prompt_bytes: jax.Array, completions: Completions) -> Scores:
        """Score completions inside a compiled step, given the prompts' bytes `[B, width]`."""
        batch, group, length = completions.tokens.shape
        answers = jnp.where(completions.mask & (completions.tokens < 256), completions.tokens, END)
        answers = jnp.pad(answers.reshape(-1, length), [(0, 0), (0, 1)], constant_values=END)
        prompts = jnp.repeat(prompt_bytes, group, axis=0)
        scores = [f.over_rows(prompts, answers) for f in self.rewards.functions if isinstance(f, Verifier)]
        return Scores(jnp.stack(scores, axis=-1).astype(jnp.float32).reshape(batch, group, -1))


def _ids(completions: Completions) -> list[list[int]]:
    tokens, mask = (np.asarray(x).reshape(-1, x.shape[-1]) for x in (completions.tokens, completions.mask))
    return [row[kept].tolist() for row, kept in zip(tokens, mask, strict=True)]
