"""A user's mistake ends with status 2 and a short message that names its cause, and leaves no run behind."""

import json
import shlex
from pathlib import Path

import pytest

FILES = {
    "data.jsonl": '{"prompt": "a", "answer": "1"}\n{"prompt": "b", "answer": "2"}\n',
    "no_answers.jsonl": '{"prompt": "a"}\n{"prompt": "b"}\n',
    "one.jsonl": '{"prompt": "a", "answer": "1"}\n',
    "number.jsonl": '{"prompt": "a", "answer": "1"}\n{"prompt": [7], "answer": "1"}\n',
    "misspelt.yaml": "group_sise: 4\n",
    "twice.yaml": "lr: 1\nlr: 2\n",
    "broken.yaml": "lr: 1\nsteps: [\n",
    "yes.yaml": "steps: yes\n",
    "other.yaml": "algorithm: ppo\n",
    "mine.py": "def fails(**_):\n    raise KeyError('oops')\n\ndef recipe(scale=1.0):\n    return scale\n",
    "lion.py": "import optax\nlion = optax.lion(1e-4)\n",
    "broken.py": "\nimport no_such_module\n",
}

MISTAKES = [
    ("train grop", "did you mean grpo"),
    ("train", "ALGO"),
    ("train grpo --group-size 1", "--group-size 1"),
    ("train grpo --group-sise 4", "did you mean --group-size"),
    ("train grpo --steps -1", "--steps"),
    ("train grpo --lr fast", "--lr"),
    ("train grpo --lr nan", "--lr"),
    ("train grpo --kl-coef -1", "--kl-coef"),
    ("train grpo --top-p 0", "--top-p"),
    ("train grpo --dtype float16", "bfloat16"),
    ("train grpo --temperature 0", "--temperature"),
    ("train grpo --minibatches 5", "must divide"),
    ("train grpo --task grid --difficulty 99", "--difficulty"),
    ("train grpo --max-new-tokens 99999", "--max-new-tokens"),
    ("train grpo --max-prompt-tokens 2", "--max-prompt-tokens"),
    ("train grpo --task maze", "grid, countdown, sort"),
    ("train grpo --model tinny", "did you mean tiny"),
    ("train grpo --model ./nowhere", "nowhere"),
    (f"train grpo --chat --model {Path(__file__).parents[1]}/models/fixtures/gpt2", "no chat template"),
    ("train grpo --resume", "--out"),
    ("train grpo --out data.jsonl", "data.jsonl"),
    ("train grpo --task grid --data data.jsonl", "not both"),
    ("train grpo --eval-data data.jsonl", "--eval-data"),
    ("train grpo --data nowhere.jsonl", "nowhere.jsonl"),
    ("train grpo --data data.jsonl --difficulty 3", "--difficulty"),
    ("train grpo --data one.jsonl", "--eval-data"),
    ("train grpo --data number.jsonl", "number.jsonl line 2"),
    ("train grpo --data no_answers.jsonl", "needs the column 'answer'"),
    ("train grpo --data no_answers.jsonl --reward answer_format --warm-start-steps 5", "demonstrations"),
    ("train grpo --reward numeric_mach", "did you mean numeric_match"),
    ("train grpo --reward nowhere.py:f", "no file nowhere.py"),
    ("train grpo --reward mine.py:fail", "did you mean fails"),
    ("train grpo --reward broken.py:f", "broken.py line 2 raised ModuleNotFoundError"),
    ("train grpo --reward answer_format answer_format", "two rewards"),
    ("train grpo --reward-weights 1 2", "--reward-weights"),
    ("train grpo --correct-reward other", "--correct-reward"),
    ("train grpo --optimizer mine.py:recipe", "optax"),
    ("train grpo --optimizer lion.py:lion --lr 1", "--lr sets AdamW"),
    ("train grpo --reward mine.py:fails --warm-start-steps 0 --out run", "fails raised KeyError"),
    ("train mine.py:recipe --scale 2", "must return a Recipe, not 2.0"),
    ("train grpo --config misspelt.yaml", "group_sise (did you mean group_size"),
    ("train grpo --config twice.yaml", "twice.yaml line 2"),
    ("train grpo --config broken.yaml", "broken.yaml line 3"),
    ("train grpo --config yes.yaml", "--steps"),
    ("train grpo --config other.yaml", "ppo"),
    ("train grpo --config nowhere.yaml", "nowhere.yaml"),
    ("eval tiny --samples 0", "--samples"),
    ("eval tiny --task key-door --hindsight-template {prompt}", "is for training"),
    ("score no_answers.jsonl --correct-reward numeric_match", "does not report"),
    ("eval tiny --checkpoint best", "run folder"),
    ("eval .", "config.json"),
    ("sample tiny ''", "is empty"),
    ("sample tiny", "prompt"),
]


@pytest.mark.parametrize(("command", "cause"), MISTAKES)
def test_a_mistake_is_named(rlx_command, command, cause):
    for name, content in FILES.items():
        Path(name).write_text(content)
    result = rlx_command(*shlex.split(command))
    assert (result.status, result.out) == (2, "")
    assert cause in result.err.partition("rlx: error: ")[2]
    assert not list(Path().rglob("config.yaml"))


def test_list_names_what_there_is(rlx_command):
    names = json.loads(rlx_command("list", "--json").out)
    assert names.keys() == {"algorithms", "tasks", "models", "rewards", "environments"}
    assert "grpo" in names["algorithms"]


def test_help_includes_the_algorithms_and_the_tasks_own_options(rlx_command, capfd):
    with pytest.raises(SystemExit, match="0"):
        rlx_command("train", "grpo", "--help")
    text = capfd.readouterr().out
    assert all(flag in text for flag in ("--steps", "--kl-coef", "--difficulty"))
