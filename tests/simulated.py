"""Several devices on one CPU. JAX fixes their number when it starts, so they need a process of their own."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path


def on_devices(count, function, *arguments):
    """What `function(*arguments)` returns there. It must lie at the top of a module."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(count), "JAX_PLATFORMS": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "call"
        file.write_bytes(pickle.dumps((function, arguments)))
        command = [sys.executable, "-m", "tests.simulated", file]
        subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], check=True, timeout=600)
        return pickle.loads(file.read_bytes())


if __name__ == "__main__":
    call = Path(sys.argv[1])
    function, arguments = pickle.loads(call.read_bytes())
    call.write_bytes(pickle.dumps(function(*arguments)))
