"""Show in a dry run what online RL would see: its counts, its first prompt and its rewards."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.table import Table

from rlx.data.prompts import PromptSet
from rlx.data.rows import row_location
from rlx.io.console import excerpt, printable
from rlx.online.options import OnlineOptions
from rlx.rollout.dialogue import Dialogue
from rlx.rollout.problem import Problem

_ROWS, _DEMONSTRATIONS = 3, 8
_MADE_UP = {"string": "1", "integer": 1, "number": 1, "boolean": False, "array": [], "object": {}}
_UNRELATED = "I do not know."


def preview_problem(problem: Problem, options: OnlineOptions) -> Iterator[Any]:
    data, drawn = problem.data, options.steps * options.prompts_per_step
    named = {f"held-out {name}": facts for name, facts in data.get("held_out_sets", {}).items()}
    sets = {"training": data["train"], **(named or {"held out": data["held_out"]})}
    lines = [f"{name}: {facts['rows']} prompts, and {facts['too_long']} too long" for name, facts in sets.items()]
    plan = f"{options.steps} steps of {options.prompts_per_step} prompts x {options.group_size} completions"
    yield "\n".join([*lines, f"{plan}: {drawn / len(problem.train):.3g} passes over the training prompts"])
    if problem.grader.dialogue:
        yield from _episode(problem, problem.grader.dialogue)
    else:
        yield from (_first_prompt(problem.train), _reward_table(problem))


def _first_prompt(prompts: PromptSet) -> str:
    tokens = prompts.encode(np.array([0])).mask.sum()
    title = f"the first prompt as the model reads it ({tokens} tokens; the longest has {prompts.longest})"
    return printable(f"{title}:\n{prompts.text(0)}")


def _reward_table(problem: Problem) -> Table:
    """Score, with no model, made-up completions: any known right one, an unrelated one and an empty one."""
    grader, rng = problem.grader, np.random.default_rng(0)
    rows, texts = [], []
    for row in problem.train.rows[:_ROWS]:
        known = [problem.task.demonstrate(row, rng)] if problem.task.demonstrate else []
        for text in (*known, _UNRELATED, ""):
            rows.append(row)
            texts.append(text)
    ids = [[*row, *grader.tokenizer.closing] for row in grader.tokenizer.encode(texts, as_prompt=False)]
    places = list(map(row_location, rows))
    scores = grader.rewards.score(rows, places, texts, ids)
    if grader.rewards.step_function is not None:
        grader.rewards.score_steps(rows, texts, ids, places)
    table = Table("row", "made-up completion", *map(printable, grader.rewards.names), box=None, pad_edge=False)
    for place, text, values in zip(places, texts, scores, strict=True):
        table.add_row(printable(place), excerpt(repr(text)), *("None" if np.isnan(x) else f"{x:.3g}" for x in values))
    return table


def _episode(problem: Problem, dialogue: Dialogue) -> Iterator[Any]:
    """Play the longest of a few demonstrations, or else made-up actions, and show which tokens are trained on."""
    rows, demonstrate, rng = problem.train.rows[:_DEMONSTRATIONS], problem.task.demonstrate, np.random.default_rng(0)
    scripts = [demonstrate(row, rng) for row in rows] if demonstrate else []
    if dialogue.has_tools and all(isinstance(script, str) for script in scripts):
        scripts = [[*map(_made_up_call, rows[0]["tools"][:1]), scripts[0] if scripts else _UNRELATED]]
    scripts = scripts or [[_UNRELATED]]
    episodes = dialogue.replay(rows[: len(scripts)], scripts, list(map(str, range(len(scripts)))))
    episode = max(episodes, key=lambda each: (not each.truncated, len(each.turns)))

    (prompt,) = dialogue.prompt_ids([episode])
    lines = [f"a made-up episode as the model reads it (the longest prompt may have {problem.train.longest} tokens):"]
    marked = zip([*prompt, *episode.tokens], [0] * len(prompt) + episode.turn_of_token, strict=True)
    for turn, run in itertools.groupby(marked, operator.itemgetter(1)):
        ids = [token for token, _ in run]
        lines += [f"--- {len(ids)} tokens, {f'turn {turn}, trained on' if turn else 'not trained on'}"]
        lines += [dialogue.tokenizer.spell(ids)]
    yield printable("\n".join(lines + ["--- out of tokens (--max-new-tokens)"] * episode.truncated))

    rewards, row = problem.grader.rewards, {**episode.row, **episode.columns}
    (scores,) = rewards.score([row], [row_location(episode.row)], [episode.completion], [episode.tokens])
    table = Table("reward", "of this episode", box=None, pad_edge=False)
    for name, score in zip(rewards.names, scores, strict=True):
        table.add_row(printable(name), f"{score:g}")
    yield table


def _made_up_call(schema: dict[str, Any]) -> dict[str, Any]:
    tool = schema["function"]
    needed = ((name, tool["parameters"]["properties"][name]) for name in tool["parameters"].get("required", ()))
    return {
        "name": tool["name"],
        "arguments": {k: x.get("enum", [_MADE_UP.get(str(x.get("type")))])[0] for k, x in needed},
    }
