"""The built package, away from this checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def _environment(folder, source):
    """It has raycompile from `source`, and this environment's packages but not its editable install."""
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    (site,) = folder.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = [folder / "venv/bin/pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--ignore-installed", source], check=True)
    return folder / "venv/bin"


@pytest.fixture(scope="module")
def from_a_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True
    )
    return _environment(folder, *folder.glob("*.whl"))


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return _environment(tmp_path_factory.mktemp("git"), f"git+{ROOT.as_uri()}")


def run(tmp_path, *command, **env):
    """The last word is an example."""
    example = shutil.copy(ROOT / "examples" / command[-1], tmp_path)
    env |= {"RAYCOMPILE_FALLBACK": "0", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": ""}
    env |= {"TORCH_COMPILE_CACHE_KEY_TAG": tmp_path.name, "RAYCOMPILE_RECORD": str(tmp_path / "recordings")}
    done = subprocess.run(
        [*command[:-1], example], cwd=tmp_path, env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return done


@pytest.mark.slow
def test_the_example_runs_from_a_wheel_on_a_private_instance(from_a_wheel, tmp_path):
    output = run(tmp_path, from_a_wheel / "python", "quick_start.py").stdout
    assert "The result matches eager." in output
    assert "Built on this machine instead: 0" in output
    assert "Built by Ray actors: 0" not in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "install", "way"),
    [
        ("trainer", "from_a_wheel", "variable"),
        ("trainer", "from_git", "run"),
        ("accelerate", "from_a_wheel", "run"),
        ("accelerate", "from_git", "variable"),
        ("spawn", "from_a_wheel", "variable"),
        ("spawn", "from_git", "run"),
    ],
)
def test_unedited_programs(cluster, tmp_path, request, command, program, install, way):
    programs = request.getfixturevalue(install)
    launcher, env = (
        ([programs / "raycompile", "run"], {}) if way == "run" else ([], {"RAYCOMPILE_ENABLE": "1"})
    )
    run(
        tmp_path,
        *launcher,
        programs / "python",
        f"unedited/with_{program}.py",
        RAYCOMPILE_ADDRESS=cluster.address,
        **env,
    )
    counts = [
        json.loads(command("report", it, "--json").stdout)["counts"] for it in tmp_path.glob("recordings/*")
    ]
    assert len(counts) == (2 if program == "spawn" else 1)
    assert sum(it["compiled_remote"] for it in counts) > sum(it["compiled_local"] for it in counts) == 0
