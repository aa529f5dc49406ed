"""A task on which a small pretrained model is sometimes right: name the word at a given place in a list.

    rlx train grpo --model HuggingFaceTB/SmolLM2-135M-Instruct --task examples/nth_word.py:nth_word \\
        --lora-rank 8 --lr 5e-4 --kl-coef 0 --prompts-per-step 8 --steps 32

The held-out lists are made of words that no training list has. Every word of a list is equally often the answer, so a
model that only learns to reply with one of them is right once in four times.
"""

import random
import zlib
from typing import Any

import rlx

PLACES = ["first", "second", "third", "fourth"]
NOUNS = """apple bread chair cloud river tiger horse stone table paper glass house money music night ocean piano queen
radio snake sugar train water wheel window garden forest bridge candle doctor engine flower island jacket kitchen ladder
market mirror needle orange pencil rabbit school ticket tower valley winter basket bottle button camera castle cheese
circle coffee cotton desert dragon farmer finger guitar hammer honey lemon letter monkey mountain onion pepper pocket
rocket salt shadow sheep shirt silver soap spider star storm summer sword tomato tooth truck village wall whale wolf
wood bird boat book cake coat corn door duck fire fish frog gold hand hill king lake lamp leaf lion milk moon nest
rain ring road rope sand ship snow tree"""


def problems(words: list[str], count: int) -> list[dict[str, Any]]:
    rng, rows = random.Random(0), []
    for number in range(count):
        listed, place = rng.sample(words, len(PLACES)), number % len(PLACES)
        prompt = f"List: {', '.join(listed)}\nThe {PLACES[place]} word in the list:"
        rows.append({"prompt": prompt, "answer": listed[place], "listed": listed})
    return rows


def reply(completion: str) -> str:
    return completion.strip(" \n\"'.,").lower()


def right_word(completions: list[str], answer: list[str], **_: Any) -> list[bool]:
    return [reply(text) == word for text, word in zip(completions, answer, strict=True)]


def any_listed_word(completions: list[str], listed: list[list[str]], **_: Any) -> list[bool]:
    """A control that pays for the form of an answer alone."""
    return [reply(text) in words for text, words in zip(completions, listed, strict=True)]


def coin(prompts: list[str], completions: list[str], **_: Any) -> list[bool]:
    """A control that pays half of the answers at random. The batch seeds it, so that a run can be repeated."""
    rng = random.Random(zlib.crc32("".join(prompts + completions).encode()))
    return [rng.random() < 0.5 for _ in completions]


def nth_word() -> rlx.Task:
    words = NOUNS.split()
    defaults = {"chat": False, "max_new_tokens": 4, "stop": [",", ".", "\n"], "eval_prompts": 200, "eval_samples": 1}
    return rlx.Task(
        train=problems(words[::2], 4000),
        held_out=problems(words[1::4], 200),
        test=problems(words[3::4], 200),
        rewards=[right_word],
        defaults=defaults,
    )
