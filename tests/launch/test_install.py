import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import ROOT

pytestmark = pytest.mark.long
UV = Path(sys.executable).with_name("uv")


@pytest.fixture
def source(tmp_path):
    """The checkout as it is now, committed in a repository of its own."""
    listed = subprocess.check_output(
        ["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True
    )
    folder = tmp_path / "source"
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = [
        "git",
        "-c",
        "user.name=podctl",
        "-c",
        "user.email=podctl@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        subprocess.run([*git, *command], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_base_install_runs_the_bundled_recipe_outside_the_checkout(podctl, source, tmp_path, origin):
    def uv(*arguments):
        variables = podctl.variables | {"UV_CACHE_DIR": str(tmp_path / "uv"), "UV_PYTHON": sys.executable}
        subprocess.run([UV, "--quiet", "--no-config", *arguments], cwd=tmp_path, env=variables, check=True)

    python = tmp_path / "env" / "bin" / "python"
    uv("venv", "env")
    if origin == "wheel":
        uv("build", source, "--out-dir", "dist")  # through the source distribution
    wanted = next(tmp_path.glob("dist/*.whl")) if origin == "wheel" else f"git+file://{source}"
    uv("pip", "install", "--python", python, wanted)
    shutil.rmtree(source)
    podctl.command = [python.with_name("podctl")]

    short = ("--set", "train.steps=3", "--set", "data.held_out=null")
    assert "succeeded at step 3" in podctl("launch", "--pod", "local", "llama", *short)
    if origin == "git":
        assert "160 rows of 256" in podctl("data", "preview", "llama", "--hardware", "cpu")
    (pins,) = tmp_path.glob("env/lib/*/site-packages/podctl/project/libtpu.txt")
    assert pins.read_bytes() == (ROOT / "libtpu.txt").read_bytes()
    assert subprocess.run([python, "-c", "import jax"], capture_output=True).returncode == 1
