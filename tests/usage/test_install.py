"""The built package, away from this checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_example_runs_from_a_wheel_on_a_private_instance(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (site,), (wheel,) = tmp_path.glob("venv/lib/*/site-packages"), tmp_path.glob("*.whl")
    shutil.unpack_archive(wheel, site, "zip")
    # This brings the dependencies, and not the editable install, which is itself a .pth file.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    example = shutil.copy(ROOT / "examples" / "quick_start.py", tmp_path)
    env = {"RAYCOMPILE_FALLBACK": "0", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": ""}
    output = subprocess.check_output(
        [tmp_path / "venv/bin/python", example], cwd=tmp_path, env=os.environ | env, text=True
    )
    assert "The result matches eager." in output
    assert "Built on this machine instead: 0" in output
    assert "Built by Ray actors: 0" not in output
