"""A signal ends any wait for a user's code."""

import asyncio
import contextlib
import multiprocessing
import queue
import re
import signal
import subprocess
import sys
import threading
import time

import pytest

from rlx.errors import Interrupted
from rlx.parallel import signals
from rlx.parallel.signals import StopRequest
from rlx.preference.labellers.functions import ByFunction
from rlx.preference.labellers.labels import Pair
from rlx.rewards import calling
from rlx.rewards.calling import Caller
from rlx.rewards.components import Rewards
from rlx.tasks.environment import start_episode, take_action

ROW = {"prompt": "p"}
AGES = 600


def terminate(*_):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)


def hang(*_, **__):
    terminate()
    time.sleep(AGES)


def score(function, **options):
    return Rewards([function], "", caller=Caller(**options)).score([ROW], ["line 1"], ["a"], [[0]])


def catches_exceptions(**_):
    while True:
        with contextlib.suppress(Exception):
            hang()


def catches_everything(**_):
    with contextlib.suppress(BaseException):
        hang()
    return [0]


def catches_everything_and_hangs_again(**_):
    catches_everything()
    time.sleep(AGES)


def raises_its_own(**_):
    try:
        hang()
    except BaseException as error:
        raise ConnectionError from error


def backtracks(**_):
    """This holds the interpreter lock, so the signal comes from a timer of the kernel's."""
    previous = signal.signal(signal.SIGVTALRM, terminate)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    try:
        re.fullmatch("(a+)+", "a" * 60 + "b")
    finally:
        signal.signal(signal.SIGVTALRM, previous)


class HungEnvironment:
    reset = step = hang


WAITS = {
    "plain": lambda: score(hang),
    "time limit": lambda: score(hang, timeout=AGES),
    "retries": lambda: score(hang, retries=3),
    "except Exception": lambda: score(catches_exceptions),
    "bare except": lambda: score(catches_everything),
    "bare except, then more": lambda: score(catches_everything_and_hangs_again),
    "wrapped": lambda: score(raises_its_own),
    "regular expression": lambda: score(backtracks),
    "step reward": lambda: Rewards([], "", step_function=hang).score_steps([ROW], ["a"], [[0]], ["line 1"]),
    "reset": lambda: start_episode(HungEnvironment, ROW),
    "step": lambda: take_action(HungEnvironment(), "a", ROW),
    "labeller": lambda: list(ByFunction(lambda prompt, a, b: hang(), {}, Caller())([Pair(ROW, "a", "b")])),
}


@pytest.fixture(autouse=True)
def little_time_to_clean_up(monkeypatch):
    monkeypatch.setattr(signals, "_SECONDS_TO_CLEAN_UP", 0.05)


def test_patience_runs_out():
    with pytest.raises(Interrupted), StopRequest(patience=0.05):
        WAITS["labeller"]()


@pytest.mark.parametrize("wait", WAITS)
def test_a_signal_ends_the_wait_and_the_next_call_is_sound(wait):
    with pytest.raises(Interrupted, match="stopped by SIGTERM"), StopRequest():
        WAITS[wait]()
    assert score(lambda **_: [1]).item() == 1


def test_a_signal_ends_the_pause_before_a_retry(monkeypatch):
    monkeypatch.setattr(calling, "_FIRST_PAUSE", AGES)
    monkeypatch.setattr(calling, "warn", lambda _: threading.Timer(0.05, terminate).start())
    with pytest.raises(Interrupted), StopRequest():
        score(lambda **_: 1 / 0, retries=1)


def test_an_async_reward_is_cancelled_and_not_retried(capsys):
    calling.event_loop()
    cancelled, before, threads = threading.Event(), set(threading.enumerate()), []

    async def judge(**_):
        threads.extend(thread for thread in set(threading.enumerate()) - before if thread.name == "rlx-user-code")
        terminate()
        try:
            await asyncio.sleep(AGES)
        finally:
            cancelled.set()

    with pytest.raises(Interrupted), StopRequest():
        score(judge, retries=3)
    assert cancelled.wait(60)
    (caller,) = threads
    caller.join(60)
    assert not caller.is_alive() and "Retry" not in capsys.readouterr().err


def test_no_call_starts_after_a_signal():
    with pytest.raises(Interrupted), StopRequest():
        signal.raise_signal(signal.SIGTERM)
        score(lambda **_: pytest.fail("it was called"))


def test_a_long_wait_is_shown_with_the_functions_name(monkeypatch):
    said = queue.Queue()
    monkeypatch.setattr(signals, "warn", said.put)
    monkeypatch.setattr(signals, "_LONG_WAIT", 0)

    def slow_judge(**_):
        return [said.get(timeout=60).startswith("still waiting for slow_judge after")]

    assert score(slow_judge).item() == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_reward_can_terminate_a_process_that_it_forked():
    fork = multiprocessing.get_context("fork")
    started = fork.Event()
    child = fork.Process(target=lambda: started.set() or time.sleep(AGES), daemon=True)
    with StopRequest():
        child.start()
        started.wait(60)
        child.terminate()
        child.join(60)
    assert child.exitcode == -signal.SIGTERM


COMMAND_WITH_A_HUNG_THREAD = """
import sys, threading, time, types
from rlx import cli, errors

def list_command(_):
    threading.Thread(target=time.sleep, args=[600]).start()
    raise errors.Interrupted("stopped", 15)

errors._SECONDS_TO_EXIT = 0.1
sys.modules["rlx.cli.models"] = types.SimpleNamespace(list_command=list_command)
sys.exit(cli.main())
"""


def test_a_thread_that_a_reward_left_does_not_keep_the_command_alive():
    done = subprocess.run([sys.executable, "-c", COMMAND_WITH_A_HUNG_THREAD, "list"], timeout=120, check=False)
    assert done.returncode == 143
