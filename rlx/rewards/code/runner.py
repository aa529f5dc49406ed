"""Run Python sources, each in a child process with limits. sandbox.py makes the limits that confine them.

A supervisor process starts the children, and clears up when its input closes. So it does however rlx ends, even by
kill -9. This file is also that process's script, so it imports nothing from rlx.
"""

import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

NOBODY = 65534
# The statuses of a child that used up its CPU time, by itself and under bubblewrap.
OUT_OF_TIME = (-signal.SIGPROF, 128 + signal.SIGPROF)
_FILE_BYTES = 2**20  # For each file, and so for the output, which goes to one.
_POLL_SECONDS = 0.005
_OUTPUT_BYTES = 2**16
_LAST_CHARACTERS = 300


class Outcome(NamedTuple):
    status: int | None  # None if it ran out of time on the clock.
    started: bool  # Whether Python got as far as reading the source.
    output: str  # The end of what it printed.

    @property
    def last_words(self) -> str:
        silent = "it ran out of time" if self.status is None else f"it ended with status {self.status}"
        return self.output[-_LAST_CHARACTERS:].strip().rpartition("\n")[2] or silent


@dataclasses.dataclass(frozen=True)
class Limits:
    seconds: float = 5  # Of CPU time, so that a busy machine gives the same rewards.
    megabytes: int = 1024
    prefix: Sequence[str] = ()  # The command that starts Python.
    processes: int | None = None  # Only for a sandbox: outside one, all of the user's processes would count.
    maps_nobody: bool = False  # Whether the prefix is a bubblewrap in which root becomes NOBODY.

    @property
    def wall_seconds(self) -> float:
        return 3 * self.seconds + 2


def run(sources: Sequence[str], limits: Limits) -> list[Outcome]:
    """Run as many at once as there are cores. Identical sources run once."""
    distinct = list(dict.fromkeys(sources))
    if not distinct:
        return []
    command = [sys.executable, "-I", "-S", __file__]  # Without -I, numbers.py here would hide Python's own.
    # In a session of its own, so that Ctrl-C reaches rlx alone, which then closes its input.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as supervisor:
        assert supervisor.stdin and supervisor.stdout
        supervisor.stdin.write(json.dumps([dataclasses.asdict(limits), distinct]).encode() + b"\n")
        supervisor.stdin.flush()
        reply = json.loads(supervisor.stdout.readline() or '"the process that starts the programs ended"')
    if isinstance(reply, str):
        raise OSError(reply)
    outcomes = dict(zip(distinct, reply, strict=True))
    return [Outcome(*outcomes[source]) for source in sources]


def _start_with_nobody(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start bubblewrap with both root and NOBODY in its user namespace. By itself it maps only one user."""
    (info, to_info), (block, to_block) = os.pipe(), os.pipe()
    with os.fdopen(info) as report, os.fdopen(to_block, "w"):  # bubblewrap waits until the second is closed.
        with os.fdopen(to_info, "w"), os.fdopen(block):
            command = [command[0], "--info-fd", str(to_info), "--userns-block-fd", str(block), *command[1:]]
            process = subprocess.Popen(command, pass_fds=(to_info, block), **options)
        if text := report.read():  # Otherwise it has failed, and its output says why.
            for name in ("uid_map", "gid_map"):
                Path(f"/proc/{json.loads(text)['child-pid']}/{name}").write_text(f"0 0 1\n{NOBODY} {NOBODY} 1\n")
    return process


def _remove(folder: str) -> None:
    """Remove a folder of any depth and permissions. shutil.rmtree recurses, and so fails on a deep one."""
    with contextlib.suppress(OSError):
        return Path(folder).rmdir()
    script = 'rm -rf "$0" || { chmod -R u+rwx "$0"; rm -rf "$0"; }'
    subprocess.run(["/bin/sh", "-c", script, folder], env={"PATH": os.defpath}, stderr=subprocess.DEVNULL)


class _Child:
    def __init__(self, source: str, limits: Limits) -> None:
        with contextlib.ExitStack() as stack:
            folder = tempfile.mkdtemp(prefix="rlx-code-")
            stack.callback(_remove, folder)
            # Open files and no paths, which a sandbox might hide.
            self._request: IO[bytes] = stack.enter_context(tempfile.TemporaryFile())
            self._output: IO[bytes] = stack.enter_context(tempfile.TemporaryFile())
            os.fchmod(self._output.fileno(), 0o622)  # So that NOBODY can open /dev/stdout.
            request = (source, limits.seconds, limits.megabytes * 2**20, _FILE_BYTES, limits.processes)
            self._request.write(ascii(request).encode())
            self._request.seek(0)
            environment = {"PATH": os.defpath, "HOME": folder, "TMPDIR": folder, "PYTHONUTF8": "1"}
            environment |= {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
            script = Path(__file__).with_name("child.py").read_text()
            start = _start_with_nobody if limits.maps_nobody else subprocess.Popen
            self._process = start(
                [*limits.prefix, sys.executable, "-s", "-P", "-B", "-c", script],
                stdin=self._request,
                stdout=self._output,
                stderr=self._output,
                cwd=folder,
                env=environment,
                start_new_session=True,
            )
            stack.callback(self._kill)
            self.close = stack.pop_all().close
        self._deadline = time.monotonic() + limits.wall_seconds

    def outcome(self) -> Outcome | None:
        """Return the outcome, or None while the child runs."""
        status = self._process.poll()
        if status is None and time.monotonic() < self._deadline:
            return None
        output = os.pread(self._output.fileno(), _FILE_BYTES, 0)[-_OUTPUT_BYTES:]
        started = os.lseek(self._request.fileno(), 0, os.SEEK_CUR) > 0  # The child shares the file's offset.
        return Outcome(status, started, output.decode(errors="replace"))

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def count_cores() -> int:
    """Count the cores that this process may use, which in a cluster's job are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _supervise(sources: list[str], limits: Limits) -> list[Outcome] | None:
    """Run every source and return the outcomes, or None if rlx has stopped waiting."""
    cores, waiting, outcomes = count_cores(), list(enumerate(sources)), {}
    running: dict[int, _Child] = {}
    try:
        while waiting or running:
            while waiting and len(running) < cores:
                number, source = waiting.pop()
                running[number] = _Child(source, limits)
            if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
                return None
            for number in list(running):
                if outcome := running[number].outcome():
                    outcomes[number] = outcome
                    running.pop(number).close()
    finally:
        for child in running.values():
            child.close()
    return [outcomes[number] for number in range(len(sources))]


def _serve() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler sends it to every process. The children inherit this.
    if not (request := sys.stdin.readline()).endswith("\n"):
        return
    limits, sources = json.loads(request)
    try:
        reply: object = _supervise(sources, Limits(**limits))
    except OSError as error:
        reply = str(error)
    if reply is not None:
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve()
