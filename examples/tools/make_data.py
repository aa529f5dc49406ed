"""Writes conversations for SFT, and products for RL. Usage: python make_data.py OUT_FOLDER"""

import json
import random
import sys
from pathlib import Path
from typing import Any

from arithmetic import multiply
from transformers.utils import get_json_schema

out, rng = Path(sys.argv[1]), random.Random(0)


def conversation(a: int, b: int) -> dict[str, Any]:
    """Answer rightly, and half the time through the tool. So SFT shows the form of a call, and not when to make one."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"What is {a} times {b}?"}]
    if rng.random() < 0.5:
        call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(a * b)}]
    return {"tools": [get_json_schema(multiply)], "messages": [*messages, {"role": "assistant", "content": str(a * b)}]}


def product(a: int, b: int) -> dict[str, Any]:
    return {"prompt": f"What is {a} times {b}?", "answer": a * b}


pairs = [divmod(n, 900) for n in rng.sample(range(900 * 900), 400)]  # No pair is in two files.
pairs = [(a + 100, b + 100) for a, b in pairs]
files = {
    "chats": (conversation, 64),
    "chats-held-out": (conversation, 4),
    "train": (product, 256),
    "held-out": (product, 32),
}
out.mkdir(parents=True, exist_ok=True)
for name, (make, count) in files.items():
    (out / f"{name}.jsonl").write_text("".join(json.dumps(make(*pairs.pop())) + "\n" for _ in range(count)))
