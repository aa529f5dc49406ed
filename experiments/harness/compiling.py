"""Shorten compilation on a CPU, where it is most of the time of many short runs."""

import importlib.metadata
import os

_OLDER_CODE_GENERATORS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"


def compile_sooner() -> None:
    """Halve the time to compile a step, which then runs up to a tenth more slowly. Call it before JAX computes."""
    flags = os.environ.get("XLA_FLAGS", "")
    # Later versions lack these code generators, and XLA aborts on a flag that it does not know.
    if importlib.metadata.version("jax").startswith("0.10.") and _OLDER_CODE_GENERATORS not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {_OLDER_CODE_GENERATORS}".strip()
