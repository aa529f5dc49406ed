"""Tests and times rlx on this machine's GPU or TPU: python -m experiments.bench_accelerator --out DIR

Run it in a clone that has the `test` extra. It writes DIR/table.md and each row's log, and a row that fails stops no
other. Every row is a process of its own, with an empty compilation cache.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
# In a child, since the process that first touches an accelerator keeps it.
HARDWARE = "import jax; print(f'{jax.device_count()} x {jax.devices()[0].device_kind}, JAX {jax.__version__}')"


class Row(NamedTuple):
    name: str
    arguments: str  # Of Python. OUT stands for a new folder.
    result: Callable[[str, Path], str]  # From the last line printed, and that folder.


def of_bench(line: str, _: Path) -> str:
    found = json.loads(line)
    return (
        f"{found['s_per_step']:.3g} s a step, {found['first_step_s']:.0f} s for the first, "
        f"{found.get('device_gb', found['rss_gb']):.1f} GB, {found['matmul_share']:.0%} of the matmul rate"
    )


def of_rates(line: str, out: Path) -> str:
    found = json.loads(line)
    peak = f", {found['update_peak_share']:.0%} of peak in the update" if "update_peak_share" in found else ""
    return f"{of_bench(line, out)}, {found['tokens_per_s']:,.0f} sampled tokens a second{peak}"


def of_run(_: str, out: Path) -> str:
    summary = json.loads((out / "summary.json").read_text())
    return f"pass@1 {summary['start']['pass@1']:.2f} to {summary['final']['pass@1']:.2f}"


def of_sweep(_: str, out: Path) -> str:
    finals = [json.loads(file.read_text())["final"] for file in out.rglob("summary.json")]
    return f"{sum(final is not None for final in finals)} of {len(finals)} runs finished"


def rows(quick: bool) -> list[Row]:
    short = "--steps 2 --warm-start-steps 2 --difficulty 3" if quick else ""
    seeds, rates = (2, "1e-4,2e-4") if quick else (8, "2e-5,4e-5,7e-5,1e-4,1.5e-4,2e-4,4e-4,8e-4")
    tests = "tests/kernels/test_oracles.py" if quick else "tests/kernels tests/models/test_fused_attention.py"
    steps = [("tiny", "float32"), ("smol", "float32"), ("smol", "bfloat16"), ("large", "bfloat16")][: 1 if quick else 4]
    rated = "tiny" if quick else "half"
    return [
        Row("kernel tests", f"-m pytest -q {tests}", lambda line, _: line),
        Row("quick start", f"-m rlx train grpo --out OUT {short}", of_run),
        *(Row(f"{name} {dtype}", f"-m experiments.bench {name} --dtype {dtype}", of_bench) for name, dtype in steps),
        Row(f"{rated} rates", f"-m experiments.bench {rated} --dtype bfloat16 --breakdown", of_rates),
        Row("sweep", f"-m rlx sweep grpo --seeds {seeds} --grid lr={rates} --out OUT {short}", of_sweep),
    ]


def run(row: Row, log: Path) -> tuple[bool, str]:
    """Whether it passed, and its line of the table."""
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as file:
        out, environment = Path(scratch, "out"), os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{scratch}/compiled"}
        command = [sys.executable, *(str(out) if word == "OUT" else word for word in row.arguments.split())]
        began = time.perf_counter()
        done = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=file, text=True)
        seconds, passed = time.perf_counter() - began, done.returncode == 0
        file.write(done.stdout)
        result = row.result(done.stdout.strip().rpartition("\n")[2], out) if passed else f"failed: see {log.name}"
    return passed, f"| {row.name} | {seconds:.0f} | {result} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/accelerator"))
    parser.add_argument("--quick", action="store_true", help="Small rows that only try the command, also on a CPU.")
    arguments = parser.parse_args()
    hardware = subprocess.check_output([sys.executable, "-c", HARDWARE], text=True).strip()
    if " x cpu" in hardware and not arguments.quick:
        parser.error("JAX sees no GPU or TPU. BUILD.md has the installs, and --quick runs on a CPU")
    arguments.out.mkdir(parents=True, exist_ok=True)
    lines = [
        hardware + (", with --quick" if arguments.quick else ""),
        "",
        "| what | seconds in all | result |",
        "|---|---|---|",
    ]
    print(*lines, sep="\n", flush=True)
    failures = 0
    for row in rows(arguments.quick):
        passed, line = run(row, arguments.out / f"{row.name.replace(' ', '-')}.log")
        failures += not passed
        lines.append(line)
        print(line, flush=True)
        (arguments.out / "table.md").write_text("\n".join(lines) + "\n")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
