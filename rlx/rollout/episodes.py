"""Play a batch of episodes: the device samples a turn of each from its KV cache, and the host replies."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rlx.data.rows import Row
from rlx.generation.decoding import Decoding
from rlx.generation.engine import Completions, open_episodes, take_turn
from rlx.models.base import LanguageModel, Prompts
from rlx.parallel import hosts
from rlx.parallel.overlap import Pausing
from rlx.rollout.dialogue import Dialogue
from rlx.tasks.environment import Episode
from rlx.tasks.tool_calls import FAULTS


class Replies(NamedTuple):
    """What the device needs for a turn."""

    unread: Prompts  # [B, G, T]: each episode's tokens since the model's last.
    is_live: Any  # [B, G]
    turn: Any


# `sample_turn`, compiled with a member axis and with all but its `context` and `given` filled in.
DrawTurn = Callable[[Any, Any], tuple[Completions | None, Any]]


def sample_turn(
    dialogue: Dialogue, model: LanguageModel, context: Any, given: Any, key: jax.Array, decoding: Decoding, first: Any
) -> tuple[Completions | None, Any]:
    """Read the Replies that are `given`, and return a turn and the new context. At first it only reads Prompts."""
    if context is None:
        return None, open_episodes(model, given, decoding.group_size, dialogue.max_tokens)
    key, decoding = jax.random.fold_in(key, given.turn), decoding.replace(max_new_tokens=dialogue.max_turn_tokens)
    return take_turn(model, context, given.unread, given.is_live, key, decoding, dialogue.stopping, first)


def play(
    dialogue: Dialogue,
    draw: DrawTurn,
    prompts: Prompts,
    rows: Mapping[int, Sequence[Row]],
    seeds: Mapping[int, Sequence[str]],
    group_size: int,
) -> Pausing[tuple[Prompts, Completions, dict[int, list[Episode]]]]:
    """Play a group of episodes for each of `prompts` `[members, B, P]`, as `[members, B, G, T]`.

    `rows` has the members that play, each with the rows of its first prompts, and `seeds` has their environments'
    seeds. Any other place stays empty. The prompts are returned as the environments have completed them.
    """
    shape = (*prompts.tokens.shape[:2], group_size)
    places = [(m, b, g) for m, own in rows.items() for b in range(len(own)) for g in range(group_size)]
    started = dialogue.start([rows[m][b] for m, b, _ in places], [seeds[m][b] for m, b, _ in places], hosts.on_writer)
    episodes = dict(zip(places, started, strict=True))
    for episode in started:
        episode.awaits_score = True
    prompts = _with_own_prompts(dialogue, prompts, rows, episodes, group_size)

    logprobs, entropies = np.zeros((2, *shape, dialogue.max_tokens), np.float32)
    in_cache, turn, experts = dict.fromkeys(places, 0), 0, None
    _, context = draw(None, prompts)
    while live := {at: episode for at, episode in episodes.items() if not episode.is_over}:
        unread = [live[at].tokens[in_cache[at] :] if at in live else [] for at in np.ndindex(shape)]
        padded = Prompts(*(x.reshape(*shape, -1) for x in Prompts.pad(unread, dialogue.max_tokens)))
        is_live = np.reshape([at in live for at in np.ndindex(shape)], shape)
        drawn, context = draw(context, Replies(padded, is_live, np.full(shape[0], turn)))
        yield
        assert drawn is not None
        experts, drawn = drawn.experts, jax.tree.map(np.asarray, drawn._replace(experts=None))
        ids = [drawn.tokens[at][drawn.mask[at]].tolist() for at in live]
        for (at, episode), each in zip(live.items(), ids, strict=True):
            start, in_cache[at] = len(episode.tokens), len(episode.tokens) + len(each)
            for whole, part in ((logprobs, drawn.logprobs), (entropies, drawn.entropies)):
                whole[at][start : in_cache[at]] = part[at][: len(each)]
        # In one process only, as with rewards.
        dialogue.respond([*live.values()], ids, [bool(drawn.truncated[at]) for at in live], hosts.on_writer)
        turn += 1

    played = {m: [episode for at, episode in episodes.items() if at[0] == m] for m in rows}
    return prompts, _as_arrays(episodes, logprobs, entropies, dialogue.has_tools)._replace(experts=experts), played


def _with_own_prompts(
    dialogue: Dialogue, prompts: Prompts, rows: Mapping[int, Sequence[Row]], episodes: dict[Any, Episode], size: int
) -> Prompts:
    """Put in the prompts that environments have rewritten.

    A group shares what its episodes' prompts begin with, as far as that fits. Each then reads the rest of its own.
    """
    prompts, width = Prompts(*map(np.array, prompts)), prompts.tokens.shape[-1]
    for m, b in {at[:2] for at, episode in episodes.items() if episode.row is not rows[at[0]][at[1]]}:
        group = [episodes[m, b, g] for g in range(size)]
        are_alike = all(episode.row["prompt"] == group[0].row["prompt"] for episode in group)
        own = dialogue.prompt_ids(group[:1]) * size if are_alike else dialogue.prompt_ids(group)
        shared = os.path.commonprefix(own)[:width]  # noqa: RUF071
        prompts.tokens[m, b], prompts.mask[m, b] = Prompts.pad([shared], width)
        for episode, ids in zip(group, own, strict=True):
            dialogue.read(episode, ids[len(shared) :])
            episode.own_prompt_tokens = len(episode.tokens)
    return prompts


def _as_arrays(episodes: dict[Any, Episode], logprobs: Any, entropies: Any, has_tools: bool) -> Completions:
    tokens, turns = np.zeros((2, *logprobs.shape), np.int32)
    truncated, has_cut_turn = np.zeros((2, *logprobs.shape[:-1]), bool)
    calls = np.zeros((*truncated.shape, 1 + len(FAULTS)), np.int32)
    for at, episode in episodes.items():
        tokens[at][: len(episode.tokens)], turns[at][: len(episode.tokens)] = episode.tokens, episode.turn_of_token
        truncated[at], has_cut_turn[at] = episode.truncated, episode.has_cut_turn
        faults = [fault for turn in episode.turns for fault in turn.faults]
        calls[at] = [len(faults), *map(faults.count, FAULTS)]
    arrays: Any = (tokens, turns > 0, logprobs, entropies, truncated, turns, has_cut_turn, calls if has_tools else None)
    return Completions(*arrays)
