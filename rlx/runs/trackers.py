"""Send copies of a run's metrics and samples to TensorBoard and Weights & Biases. metrics.jsonl stays the record."""

import contextlib
import logging
import math
import os
import pathlib
import secrets
import struct
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rlx.errors import UserError, explaining, first_line, require_extra
from rlx.io import storage
from rlx.io.console import printable
from rlx.runs.folder import METRICS, ROLLOUTS, SAMPLES, TENSORBOARD, WANDB, RunFolder, strict_json

Row = dict[str, Any]

_PACKAGES = {"tensorboard": "tensorboardX", "wandb": "wandb"}  # By the name of the tracker, and of its extra.
_WANDB_ID = f"{WANDB}/run-id"


def require(names: Sequence[str]) -> None:
    for name in names:
        require_extra(name, _PACKAGES[name], f"logging to {name}")


@contextlib.contextmanager
def open_trackers(
    names: Sequence[str], folder: RunFolder, config: Row, group: str | None, resumed_step: int | None
) -> Iterator[Callable[[Row], None]]:
    """Yield a function that logs a row. A resumed run's trackers first get what they lack of its earlier rows."""
    history = _history(folder, resumed_step) if names and resumed_step is not None else []
    feeds: list[_Feed] = []

    def log(row: Row) -> None:
        if config.get("log_rollouts") == 0:  # The user wants no text to leave the run.
            row = {name: x for name, x in row.items() if not isinstance(x, list)}
        for feed in feeds:
            feed.log(row)

    with contextlib.ExitStack() as held:
        for name in dict.fromkeys(names):
            feeds.append(_Feed(name, folder, config, group, resumed_step))
            held.push(feeds[-1].close)
        for row in history:
            log(row)
        yield log


def _history(folder: RunFolder, resumed_step: int) -> list[Row]:
    summary = folder.read_summary()
    start, final = ({f"eval/{name}": x for name, x in (summary.get(end) or {}).items()} for end in ("start", "final"))
    rows = [{"step": 0, **({} if summary.get("start_step") else start)}, *folder.read_rows(METRICS)]
    rows += [{"step": summary["steps"], **final}] if final else []  # It may be in no row.
    tables: dict[int, Row] = {row["step"]: {"samples": [], "rollouts": []} for row in folder.read_rows(SAMPLES)}
    for name, file in (("samples", SAMPLES), ("rollouts", ROLLOUTS)):
        for row in (row for row in folder.read_rows(file) if row["step"] in tables):
            tables[row["step"]][name].append(row)
    return [row | tables.get(row["step"], {}) for row in rows if row["step"] <= resumed_step]


def _table(rows: list[Row]) -> list[dict[str, Any]]:
    """Make completions into rows of texts and numbers, less the lists that have an entry for each token."""
    names = [name for name in rows[0] if name not in ("step", "tokens", "logprobs", "advantages")]
    cells = ({name: row.get(name) for name in names} for row in rows)
    return [{name: strict_json(x) if isinstance(x, list | dict) else x for name, x in row.items()} for row in cells]


class _Feed:
    """A tracker that is sent each number and table of a step once, and whose failure does not stop the run."""

    def __init__(self, name: str, folder: RunFolder, config: Row, group: str | None, resumed_step: int | None) -> None:
        self._tracker: _TensorBoard | _WeightsAndBiases
        with explaining(f"cannot log to {name}", Exception):
            if name == "tensorboard":
                self._tracker = _TensorBoard(folder, resumed_step)
            else:
                self._tracker = _WeightsAndBiases(folder, config, group, resumed_step)
        self._name = name
        self._step = self._tracker.first_step  # The tracker already has the steps before this one.
        self._sent: set[str] = set()
        self._has_failed = False

    def log(self, row: Row) -> None:
        if self._has_failed or row["step"] < self._step:
            return
        if row["step"] > self._step:
            self._step, self._sent = row["step"], set()
        numbers = {name: float(x) for name, x in row.items() if isinstance(x, int | float) and math.isfinite(x)}
        tables = {name: _table(x) for name, x in row.items() if isinstance(x, list) and x}
        if fresh := {name: x for name, x in (numbers | tables).items() if name != "step" and name not in self._sent}:
            self._sent |= fresh.keys()
            with self._contained():
                self._tracker.send(self._step, fresh)

    def close(self, error_type: object, *_: object) -> None:
        with self._contained():
            self._tracker.close(succeeded=error_type is None)

    @contextlib.contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                message = f"logging to {self._name} stopped at step {self._step}: {first_line(error)}"
                logging.getLogger(__name__).warning(f"{message}\n{METRICS} is not affected")
            self._has_failed = True


class _TensorBoard:
    """A writer of event files through the run folder. tensorboardX's own needs a thread, and cannot be flushed."""

    def __init__(self, folder: RunFolder, resumed_step: int | None) -> None:
        from tensorboardX.proto.event_pb2 import SessionLog

        self._folder = folder
        self._file = f"{TENSORBOARD}/events.out.tfevents.{time.time_ns()}"
        self.first_step = resumed_step if resumed_step is not None and folder.has(TENSORBOARD) else 0
        # At a START, TensorBoard forgets what earlier files hold from that step on.
        start = _event(step=self.first_step, session_log=SessionLog(status=SessionLog.START))
        folder.write(self._file, _event(file_version="brain.Event:2") + start)

    def send(self, step: int, values: Row) -> None:
        from tensorboardX.summary import text

        found = [
            text(name, _as_code_block(x)).value[0] if isinstance(x, list) else {"tag": name, "simple_value": x}
            for name, x in values.items()
        ]
        self._folder.append(self._file, _event(step=step, summary={"value": found}))

    def close(self, succeeded: bool) -> None:
        self._folder.flush()


def _as_code_block(table: list[Row]) -> str:
    """Indent every line, since TensorBoard would read any other as Markdown and HTML."""
    text = "\n\n".join("\n".join(f"{name}: {x}" for name, x in row.items()) for row in table)
    return "".join(f"    {line}\n" for line in printable(text).split("\n"))


def _event(**fields: Any) -> bytes:
    """Encode an event as a TFRecord: the length and the data, each followed by its checksum."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    data = Event(wall_time=time.time(), **fields).SerializeToString()
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(data)), data))


class _WeightsAndBiases:
    def __init__(self, folder: RunFolder, config: Row, group: str | None, resumed_step: int | None) -> None:
        import wandb

        settings = wandb.setup().settings
        is_online = settings.mode not in ("offline", "dryrun", "disabled")
        # Beside a run of the user's own, `login` always says no.
        if is_online and wandb.run is None and not wandb.login(prompt=False, verify=False):
            raise UserError("you are not logged in. Run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline")
        if resumed_step is None or not folder.has(_WANDB_ID):
            folder.write(_WANDB_ID, secrets.token_hex(8))
        self._path = storage.absolute(folder.path)
        self._staging = tempfile.TemporaryDirectory() if storage.in_bucket(self._path) else None
        self._run = wandb.init(
            dir=self._staging.name if self._staging else os.fspath(self._path),
            id=folder.read(_WANDB_ID).strip(),
            name=settings.run_name or self._path.name,
            project=settings.project or "rlx",
            group=group,
            config=config,
            resume="allow" if is_online else None,
            allow_val_change=True,  # A resumed run may have more steps.
            reinit="create_new",
            # Its metadata has the command line, and its copy of the code a git diff. Either may hold a credential.
            settings=wandb.Settings(console="off", silent=True, x_disable_meta=True, save_code=False),
        )
        self.first_step = self._run.step  # Offline it is 0, so each command's log holds the whole run.

    def send(self, step: int, values: Row) -> None:
        import wandb

        def table(rows: list[Row]) -> Any:
            return wandb.Table([*rows[0]], [[*row.values()] for row in rows], allow_mixed_types=True)

        values = {name: table(x) if isinstance(x, list) else x for name, x in values.items()}
        self._run.log(values, step=step)  # The step stays open for its evaluation, until a later one comes.

    def close(self, succeeded: bool) -> None:
        self._run.finish(exit_code=0 if succeeded else 1)
        if self._staging:
            with self._staging as staging:
                for log in pathlib.Path(staging).glob(f"{WANDB}/offline-run-*/*.wandb"):
                    storage.upload(log, self._path / log.relative_to(staging).as_posix())
