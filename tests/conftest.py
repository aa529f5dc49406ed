"""Nearly all of the suite's time is compilation, so tests compile unoptimised and share a cache."""

import dataclasses
import gc
import os
from pathlib import Path

import pytest

import rlx
from experiments.harness.compiling import compile_sooner
from rlx.models.architecture import SIZES
from tests.bucket import bucket  # noqa: F401

# For this process and the commands it starts. JAX reads them when it is imported.
FAST_COMPILATION = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.3",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Several processes share a GPU.
}
compile_sooner()
os.environ.update(FAST_COMPILATION)
gc.set_threshold(100_000)  # Tracing makes many objects that live long, and each collection would walk them again.
os.environ["SUBMITIT_LOG_LEVEL"] = "NOCONFIG"  # Its own set-up of logging closes the stream that pytest captures.


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory, worker_id):
    import jax

    base = tmp_path_factory.getbasetemp()
    shared = str((base if worker_id == "master" else base.parent) / "compiled")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = shared
    jax.config.update("jax_compilation_cache_dir", shared)
    os.environ["XDG_STATE_HOME"] = str(base / "state")  # Where rlx remembers the files that its user has named.


def release_programs():
    """A compiled program holds hundreds of memory mappings, and XLA aborts at Linux's usual limit of 65,530."""
    import jax

    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


def pytest_collection_modifyitems(items):
    """Start the longest test first, or it would run alone after all the others."""
    items.sort(key=lambda item: item.name != "test_every_other_recipe_learns_with_its_defaults")


def pytest_runtest_teardown(item, nextitem):
    if item.get_closest_marker("learning") or (nextitem and nextitem.path != item.path):
        release_programs()


@pytest.fixture(scope="module")
def one_layer():
    """Makes `tiny` one layer deep, which nearly halves the compiling in a test of something else."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SIZES, "tiny", dataclasses.replace(SIZES["tiny"], layers=1))
        yield


@pytest.fixture
def users_environment():
    """For a command that should run as fast as it does for a user."""
    return {name: value for name, value in os.environ.items() if name not in (*FAST_COMPILATION, "XLA_FLAGS")}


@pytest.fixture
def needed_by(tmp_path):
    """The options without which a published recipe cannot start."""

    def options(name):
        if name != "distill":
            return {}
        import optax

        rlx.load("tiny", layers=1, width=32, heads=2).trainer(optax.sgd(0)).save(tmp_path / "teacher")
        return {"teacher": str(tmp_path / "teacher")}

    return options
