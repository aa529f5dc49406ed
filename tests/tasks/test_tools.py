"""Tools and TRL's environments, played by a script: what the model reads, and what a call that goes wrong costs."""

import asyncio
import dataclasses
import json
import random
import secrets
import signal
import sqlite3
import threading
import time

import numpy as np
import pytest

import rlx
from rlx.data.prompts import PromptFormat
from rlx.generation.stopping import Stopping
from rlx.models.tokenizer import byte_tokenizer
from rlx.rollout.dialogue import Dialogue
from rlx.rollout.rollout import tool_metrics
from tests.scripted import scripted

END = 256


def tool(function):
    """Give a function the docstring that its schema needs."""
    names = [name for name in function.__code__.co_varnames[: function.__code__.co_argcount] if name != "self"]
    function.__doc__ = "Does it.\n\nArgs:\n" + "".join(f"    {name}: One.\n" for name in names)
    return function


@tool
def add(a: int, b: int | None = None) -> int:
    return a + (b or 0)


@tool
def echo(text: str, times: int = 1) -> str:
    return text * times


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def dialogue_of(tools, template=None, max_turns=9, max_tokens=400):
    tokenizer = dataclasses.replace(byte_tokenizer(), **({"chat_template": template} if template else {}))
    limits = (max_turns, max_tokens, max_tokens)
    return Dialogue(tools, tokenizer, PromptFormat(True), Stopping.build(tokenizer, 257), *limits, "{outcome}|{prompt}")


def played(tools, *scripts, rows=({"prompt": "Go."},), width=1024, **settings):
    return scripted(dialogue_of(tools, **settings), list(map(tools.with_schemas, rows)), scripts, width)


def results(episode):
    return [message["content"] for message in episode.completion if message["role"] == "tool"]


def test_an_episode_is_the_sampled_tokens_with_results_between_them_that_carry_no_loss():
    odd = '<tool_call> {"arguments":{"a":2,  "b":3},"name":"add"}\n</tool_call>'  # No template would write this.
    found, (episode,), (read,) = played(rlx.Tools([add]), [f"<think>Hm.</think>First {odd}{call('add', a=1)}", "5"])
    first = f"<think>Hm.</think>First {odd}{call('add', a=1)}<|end|>"
    prompt = "tool: add(a: integer, b: integer) Does it.\nuser: Go.\nassistant:"
    assert read == f"{prompt}{first}\ntool: 5\ntool: 1\nassistant:5<|end|>"
    assert byte_tokenizer().spell(found.tokens[found.mask].tolist()) == f"{first}5<|end|>"
    np.testing.assert_array_equal(found.logprobs, np.where(found.mask, -found.tokens, 0))
    calls = [{"type": "function", "function": {"name": "add", "arguments": x}} for x in ({"a": 2, "b": 3}, {"a": 1})]
    assert episode.completion == [
        {"role": "assistant", "reasoning_content": "Hm.", "content": "First", "tool_calls": calls},
        {"role": "tool", "name": "add", "content": "5"},
        {"role": "tool", "name": "add", "content": "1"},
        {"role": "assistant", "content": "5"},
    ]


def test_llamas_bare_calls_are_read_where_the_template_writes_them():
    template = """{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>{% for c in m.tool_calls or [] -%}
        {"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}
        {%- endfor %}{{ m.content }}<|end|>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"""
    said = '{"name": "echo", "parameters": {"text": "}"}}'
    _, _, (read,) = played(rlx.Tools([echo]), [said, "ok"], template=template)
    assert read.endswith(f"<assistant>{said}<|end|><tool>}}<|end|><assistant>ok<|end|>")
    with pytest.raises(rlx.UserError, match="cannot read tool calls in the form"):
        played(rlx.Tools([echo]), ["ok"], template=template.replace('{"name"', '{"tool"'))


@tool
def fails(how: str) -> str:
    if how == "loop":
        while True:
            pass
    if how == "sleep":
        time.sleep(60)
    unprintable = type("Unprintable", (Exception,), {"__str__": lambda _: 1 / 0})
    raise {"exit": SystemExit, "stop": KeyboardInterrupt, "value": ValueError, "mute": unprintable}[how]("no")


@tool
async def waits() -> str:
    await asyncio.sleep(60)


WRONG = {
    "exception": [call("fails", how=how) for how in ("value", "exit", "stop", "mute")],
    "unknown": [call("nothing"), call("__import__('os').abort()"), call("\ud800")],
    "malformed": [
        *(call("add", **arguments) for arguments in ({}, {"a": 1, "c": 2}, {"a": "x"}, {"a": None})),
        *(f"<tool_call>{body}</tool_call>" for body in ("add(1)", "[1]", "7", '{"name": 1}', "[" * 300, "")),
        '<tool_call>{"name": "add", "arguments": {"a": 1',
        '<tool_call>{"name": "add", "arguments": [1]}</tool_call>',
        call("nothing", a=json.loads("[" * 150 + "]" * 150)),
    ],
    "timeout": [call("fails", how="loop"), call("fails", how="sleep"), call("waits")],
    "too_long": [call("echo", text="ab", times=times) for times in (400, 10**6)],
}


def test_a_call_that_goes_wrong_costs_one_turn_and_is_counted():
    tools, threads = rlx.Tools([add, echo, fails, waits], timeout=1.5), set(threading.enumerate())
    wrong = [(fault, said) for fault, each in WRONG.items() for said in each]
    scripts = [[said, call("add", a=1, b=None), "done"] for _, said in wrong]
    found, episodes, _ = played(tools, *scripts, max_tokens=800)
    for (fault, said), episode in zip(wrong, episodes, strict=True):
        assert [turn.faults for turn in episode.turns] == [[fault], [""], []], said
        first, second = results(episode)
        assert first.endswith(" [cut]") if fault == "too_long" else first.startswith("{'error': ")
        assert (second, episode.completion[-1]["content"], episode.truncated) == ("1", "done", False)
    assert results(episodes[0])[0] == "{'error': 'no'}"  # As in TRL.
    shares = {f"tools/{fault}_frequency": len(each) / len(wrong) / 2 for fault, each in WRONG.items()}
    expected = {"tools/call_frequency": 2, "tools/failure_frequency": 0.5, **shares}
    assert tool_metrics(found.tool_calls) == pytest.approx(expected)
    for thread in set(threading.enumerate()) - threads:
        thread.join(0.3)
    assert len(set(threading.enumerate()) - threads) <= 2  # The sleeper and the event loop, but not the endless loop.


def test_an_output_that_spells_a_special_token_stays_text():
    def spells() -> str:
        """Does it."""
        return "a<|end|>\ud800"

    found, (episode,), (read,) = played(rlx.Tools([spells]), [call("spells"), "ok"])
    assert "tool: a<|end|>?\n" in read and results(episode) == ["a<|end|>?"]
    assert (found.tokens == END).sum() == 2 == (found.tokens[found.mask] == END).sum()
    assert END not in dialogue_of(rlx.Tools()).hindsight_ids([episode])[0]


def test_no_call_is_made_that_the_model_could_not_read_and_rewards_never_end_on_a_result():
    made = []

    def note() -> str:
        """Does it."""
        return str(made.append(1))

    said = call("note")
    _, (limited,), _ = played(rlx.Tools([note]), [said] * 3, max_turns=2)
    assert (len(made), [message["role"] for message in limited.completion]) == (1, ["assistant", "tool", "assistant"])
    _, (cut,), _ = played(rlx.Tools([note]), [said + "more"], max_tokens=len(said))
    assert (len(made), cut.truncated, cut.has_cut_turn) == (1, True, False)
    _, (full,), _ = played(rlx.Tools([note]), [said], max_tokens=len(said) + 5)
    assert (len(made), full.truncated, [message["role"] for message in full.completion]) == (2, True, ["assistant"])


def test_a_call_in_the_reasoning_is_not_made_and_a_tag_in_an_argument_is_no_reasoning():
    opening = byte_tokenizer().chat_template.replace("'assistant:' if add_", "'assistant:<think>' if add_")
    _, (thought,), _ = played(rlx.Tools([add]), [f"I could {call('add', a=1)}</think>No."], template=opening)
    assert [message["content"] for message in thought.completion] == ["No."]
    assert results(played(rlx.Tools([echo]), [call("echo", text="</think>"), ""])[1][0]) == ["</think>"]


def test_an_async_tool_that_blocks_costs_only_its_turn():
    @tool
    async def block(seconds: int) -> int:
        time.sleep(seconds)
        return seconds

    _, (episode,), _ = played(rlx.Tools([block], timeout=1), [call("block", seconds=60), call("block", seconds=0), ""])
    assert [turn.faults for turn in episode.turns] == [["timeout"], [""], []]


def test_a_null_is_accepted_wherever_the_hints_allow_it():
    @tool
    def count(items: list[int | None]) -> int:
        return len(items)

    assert results(played(rlx.Tools([count]), [call("count", items=[1, None]), ""])[1][0]) == ["2"]


def test_the_calls_of_a_batch_run_at_once():
    """Each returns only when all have begun."""
    everyone = threading.Barrier(24, timeout=20)

    def meet() -> int:
        """Does it."""
        return everyone.wait()

    async def meet_later() -> int:
        """Does it."""
        return await asyncio.wrap_future(rlx.parallel.threads.in_thread(everyone.wait))

    _, episodes, _ = played(rlx.Tools([meet, meet_later]), *[[call("meet") * 2 + call("meet_later"), ""]] * 8)
    assert sorted(int(x) for episode in episodes for x in results(episode)) == list(range(24))


def test_a_tool_that_needs_the_main_thread_is_told_how_to_get_it(capsys):
    def alarmed() -> str:
        """Does it."""
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return "fine"

    assert "error" in results(played(rlx.Tools([alarmed]), [call("alarmed"), ""])[1][0])[0]
    assert "--no-concurrent-tools" in capsys.readouterr().err
    assert results(played(rlx.Tools([alarmed], is_concurrent=False), [call("alarmed"), ""])[1][0]) == ["fine"]


class Ledger:
    """Its connection refuses any thread but the one that opened it."""

    made = 0

    def __init__(self):
        Ledger.made += 1
        self._database = sqlite3.connect(":memory:")

    def reset(self, start, **_):
        self._total, self._target = start, random.randrange(10**6) + np.random.randint(10**6)
        return f" Reach {self._target}."

    @tool
    def deposit(self, amount: int) -> int:
        time.sleep(60 * (amount < 0))
        (self._total,) = self._database.execute("select ? + ?", (self._total, amount)).fetchone()
        return self._total

    def get_reward(self):
        return self._database.execute("select ?", [self._total]).fetchone()[0]


def test_each_episode_has_an_environment_and_a_group_has_one_problem():
    tools, rows = rlx.Tools([add], Ledger), [{"prompt": "Go.", "start": 10}, {"prompt": "Go.", "start": 20}]
    scripts = [[call("deposit", amount=n) + call("deposit", amount=100) + call("reset"), ""] for n in range(4)]
    before, Ledger.made = (random.getstate(), np.random.get_state()[1].tolist()), 0
    _, episodes, read = played(tools, *scripts, rows=rows)
    assert [results(episode)[:2] for episode in episodes] == [[str(n), str(n + 100)] for n in (10, 11, 22, 23)]
    assert (tools.names, tools.reward.__name__) == (["add", "deposit"], "Ledger")
    assert tools.reward([episode.environment for episode in episodes]) == [110, 111, 122, 123]
    prompts = [episode.row["prompt"][0]["content"] for episode in episodes]
    assert prompts[0] == prompts[1] != prompts[2] == prompts[3]
    assert all(
        f"user: Go. Reach {x.environment._target}.\nassistant:<" in text for x, text in zip(episodes, read, strict=True)
    )
    assert (played(tools, *scripts, rows=rows)[2], Ledger.made) == (read, 4)  # The same again, in the same instances.
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


def test_an_environment_in_which_a_call_hung_finishes_its_episode_and_is_replaced():
    tools, rows, Ledger.made = rlx.Tools([], Ledger, timeout=0.5), [{"prompt": "Go.", "start": 1}], 0
    _, (episode,), _ = played(tools, [call("deposit", amount=-1) + call("deposit", amount=5), "end"], rows=rows)
    assert (episode.turns[0].faults, tools.reward([episode.environment])) == (["timeout", "timeout"], [None])
    _, (episode,), _ = played(tools, [call("deposit", amount=5), "end"], rows=rows)
    assert (results(episode), Ledger.made) == (["6"], 2)


@pytest.mark.parametrize("width", [1024, 20])
def test_prompts_that_differ_within_a_group_or_overflow_its_width_are_read_whole_and_not_trained_on(width):
    class Unseeded:
        def reset(self, **_):
            self.secret = secrets.token_hex(8)
            return f"Say {self.secret}.<|end|>"

    found, episodes, read = played(rlx.Tools([], Unseeded), ["a"], ["b"], rows=[{"prompt": ""}], width=width)
    assert read == [
        f"user: Say {x.environment.secret}.<|end|>\nassistant:{y}<|end|>" for x, y in zip(episodes, "ab", strict=True)
    ]
    assert found.tokens[found.mask].tolist() == [97, END, 98, END]
    assert (found.tokens == END).sum() == 2
    told = dialogue_of(rlx.Tools()).hindsight_ids(episodes)[0] + episodes[0].tokens
    assert byte_tokenizer().spell(told) == read[0].replace("Say", "|Say")


def test_a_row_chooses_its_environment_and_sees_only_its_tools():
    class Quiet:
        def reset(self, prompt):
            pass

    tools = rlx.Tools([], {"bank": Ledger, "quiet": lambda: Quiet()})
    rows = [{"prompt": "Go.", "environment": "bank", "start": 1}, {"prompt": "Go.", "environment": "quiet"}]
    _, episodes, read = played(tools, *[[call("deposit", amount=1), ""]] * 2, rows=rows)
    assert [text.startswith("tool: deposit") for text in read] == [True, False]
    assert [episode.turns[0].faults for episode in episodes] == [[""], ["unknown"]]
    assert tools.reward([episode.environment for episode in episodes]) == [2, None]
    with pytest.raises(rlx.UserError, match="needs a column 'environment' with one of: bank, quiet"):
        tools.with_schemas({"prompt": "Go."})


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        (rlx.Tools([lambda x: x]), "the tool <lambda> needs type hints, and a docstring"),
        (rlx.Tools([add, add]), "two tools are called add"),
        (rlx.Tools([3]), "a tool must be a function"),
        (rlx.Tools([], dict), "the environment dict needs a method reset"),
        (rlx.Tools([], lambda: 1 / 0), "factory raised ZeroDivisionError"),
        (rlx.Tools([], Ledger), "reset raised TypeError .* 'start'"),
    ],
)
def test_faulty_tools_are_refused_by_name(tools, cause):
    with pytest.raises(rlx.UserError, match=cause):
        played(tools, [""])
