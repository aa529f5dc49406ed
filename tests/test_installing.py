"""As a user gets rlx: into a new environment, and run far from the checkout. These install what is committed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
UV = [sys.executable, "-m", "uv", "--quiet"]


@pytest.mark.download
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains(source, tmp_path):
    def run(*command):
        subprocess.run(command, cwd=tmp_path, check=True)

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone")
        run(*UV, "build", "--wheel", "--out-dir", "dist", "clone")
        (package,) = tmp_path.glob("dist/*.whl")
    run(*UV, "venv", "--python", sys.executable, "new")
    run(*UV, "pip", "install", "--python", "new", package)
    run("new/bin/rlx", "train", "grpo", "--difficulty", "3", "--warm-start-steps", "2", "--steps", "2", "--out", "run")
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["steps"] == 2
    run("new/bin/rlx", "view", "run")
    assert (ROOT / "rlx/viewer/page/main.js").read_text() in (tmp_path / "run" / "view.html").read_text()
