"""Play episodes with a script in place of a model."""

import numpy as np

from rlx.generation.engine import Completions
from rlx.models.base import Prompts
from rlx.parallel.overlap import Underway
from rlx.rollout.episodes import play


def scripted(dialogue, rows, scripts, width=1024):
    """Give each episode its turns as texts. Return the arrays, the episodes, and all that each one's sampler has read.

    As in the engine, a turn is cut at the limit of a turn or of the episode. Its log-probabilities are minus its ids.
    """
    tokenizer, size = dialogue.tokenizer, len(scripts) // len(rows)
    read, used = [[] for _ in scripts], [0] * len(scripts)

    def draw(context, given):
        if context is None:
            for n, each in enumerate(read):
                each += given.tokens[0, n // size][given.mask[0, n // size]].tolist()
            return None, "context"
        tokens = np.zeros((len(scripts), dialogue.max_turn_tokens), int)
        mask, truncated = np.zeros(tokens.shape, bool), np.zeros(len(scripts), bool)
        unread = zip(*(x.reshape(len(scripts), -1) for x in given.unread), strict=True)
        for n, ((reply, is_real), is_live) in enumerate(zip(unread, given.is_live.flat, strict=True)):
            if is_live:
                whole = tokenizer.encode([scripts[n][given.turn[0]]], as_prompt=False)[0] + tokenizer.closing
                ids = whole[: min(dialogue.max_turn_tokens, dialogue.max_tokens - used[n] - is_real.sum())]
                tokens[n, : len(ids)], mask[n, : len(ids)], truncated[n] = ids, True, ids != whole
                read[n] += reply[is_real].tolist() + ids
                used[n] += is_real.sum() + len(ids)
        arrays = (tokens, mask, -1.0 * tokens, 1.0 * tokens, truncated)
        return Completions(*(x.reshape(1, len(rows), size, *x.shape[1:]) for x in arrays)), context

    ids = tokenizer.encode([dialogue.form.render(row, tokenizer) for row in rows])
    prompts = Prompts(*(x[None] for x in Prompts.pad(ids, width)))
    seeds = list(map(str, range(len(rows))))
    _, found, played = Underway(play(dialogue, draw, prompts, {0: rows}, {0: seeds}, size)).result()
    for episode in played[0]:
        episode.awaits_score = False
    return found, played[0], list(map(tokenizer.spell, read))
