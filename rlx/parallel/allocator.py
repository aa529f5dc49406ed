"""Have glibc keep the memory that one step frees for the next step.

On a CPU, XLA takes a step's scratch memory from `malloc` at every call. glibc maps so large a block afresh each time,
and the kernel's page faults then take a tenth of the step.
"""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # From <malloc.h>.
_KEPT_BYTES = 2**31 - 1  # The most that `mallopt` takes.
_MAX_CORES = 16  # One heap has one lock, for which the threads of a larger machine would wait.


def keep_freed_memory() -> None:
    """Serve every block from one heap, unless the user has tuned `malloc`. It works only before XLA's threads start."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] != "glibc" or is_tuned or len(os.sched_getaffinity(0)) > _MAX_CORES:
        return
    # Only the first heap can hold a block of over 64 MB.
    for parameter, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, _KEPT_BYTES)):
        ctypes.CDLL(None).mallopt(parameter, value)
