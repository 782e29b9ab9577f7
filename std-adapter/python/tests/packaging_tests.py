"""Installs the package as users do, each time into a new environment without torch. `.ci/run release` runs it."""

import shutil
import sys

import pytest
from subprocesses import EXAMPLES, ROOT, parse_losses, run_command

pytestmark = pytest.mark.timeout(1800)
# The profile of `check`, which has already built the wheel's dependencies.
DEV_BUILD_OPTIONS = {"MATURIN_PEP517_ARGS": "--profile dev", "timeout": 1700}
# In a shared target directory, Cargo would treat the clone's artifacts as a build of this tree.
SEPARATE_TARGET = {"CARGO_TARGET_DIR": str(ROOT / "target/python-clone")}


def build_wheel(directory):
    run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", directory, ROOT, **DEV_BUILD_OPTIONS)
    (wheel_path,) = directory.glob("embersync-*-cp310-abi3-*.whl")
    return wheel_path


def get_last_commit_url(directory):
    return f"git+{ROOT.as_uri()}@{run_command('git', 'rev-parse', 'HEAD', cwd=ROOT).strip()}"


@pytest.mark.parametrize("source", [build_wheel, get_last_commit_url])
def test_an_install_runs_outside_the_checkout(tmp_path, source):
    run_command(sys.executable, "-m", "venv", tmp_path / "venv")
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/embersync"
    run_command(python, "-m", "pip", "install", source(tmp_path), **DEV_BUILD_OPTIONS, **SEPARATE_TARGET)
    example = shutil.copy(EXAMPLES / "numpy_factorisation.py", tmp_path)

    assert parse_losses(run_command(python, example, cwd=tmp_path))[-1] < 0.02
    assert (
        parse_losses(run_command(command, "launch", "--workers=2", "--servers=2", "--", python, example, cwd=tmp_path))[
            -1
        ]
        < 0.02
    )
    train = ["train", "--demo", "--workers=2", "--transport=shm"]
    assert "Digest" in run_command(python, "-m", "embersync", *train, cwd=tmp_path)
    (installed,) = tmp_path.glob("venv/lib/*/site-packages/embersync")
    assert all((installed / name).exists() for name in ["py.typed", "_native.pyi", "torch/__init__.py"])
