"""What runs in a process of its own: drawing the problems, and the scorers that use SymPy, which may never end.

This file is that process's script, so it imports nothing from rlx.
"""

import json
import pickle
import random
import sys
import warnings


def passes(problem: str, formula: str) -> bool:
    """Tell whether a formula gets the full score. `problem` is the JSON of the task's name and the entry."""
    import reasoning_gym

    name, entry = json.loads(problem)
    return reasoning_gym.get_score_answer_fn(name)(formula, entry) >= 1


def warm_up() -> None:
    warnings.simplefilter("ignore")
    passes('["simple_integration", {"metadata": {"variable": "x", "integrand": "sin(x)"}}]', "x")


def _draw() -> None:
    import reasoning_gym

    reply, sys.stdout = sys.stdout.buffer, sys.stderr  # Some generators print their working.
    name, settings = pickle.load(sys.stdin.buffer)
    random.seed(settings["seed"])
    pickle.dump(list(reasoning_gym.create_dataset(name, **settings)), reply)


if __name__ == "__main__":
    _draw()
