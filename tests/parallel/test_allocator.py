import os
import platform
import subprocess
import sys

import pytest

COUNT_FAULTS = """
import os, resource
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import rlx, jax
with_scratch = jax.jit(lambda x: jax.lax.optimization_barrier(x + jax.numpy.zeros((128, 2**17))).sum())
for _ in range(5):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    with_scratch(1.0).block_until_ready()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc's malloc")
def test_a_steps_scratch_memory_is_mapped_only_once():
    environment = {name: x for name, x in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    command = [sys.executable, "-c", COUNT_FAULTS]
    first, *later = map(int, subprocess.check_output(command, env=environment | {"JAX_PLATFORMS": "cpu"}).split())
    assert min(later) < 32 < first  # 64 MiB is 32 pages at the fewest.
