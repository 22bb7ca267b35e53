import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_python(cluster, tmp_path):
    """Runs a script in a new process, on the shared cluster, with fallback off and no kernel cached."""

    def run(script, *launcher, **env):
        (file := tmp_path / "script.py").write_text(textwrap.dedent(script))
        own = {
            "RAYCOMPILE_ADDRESS": cluster.address,
            "RAYCOMPILE_FALLBACK": "0",
            "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"),
            "PYTHONPATH": os.getcwd(),
            "TORCH_COMPILE_CACHE_KEY_TAG": tmp_path.name,
        }
        command = [*(launcher or [sys.executable]), file]
        done = subprocess.run(command, env={**os.environ, **own, **env}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-6000:]
        return done

    return run


@pytest.fixture
def run_example(tmp_path):
    short = tempfile.mkdtemp(prefix="rce-", dir="/tmp")  # Ray's sockets need a short path.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}\n")  # Or Ray asks which cloud it is on.

    def run(*command, **env):
        own = {
            "HOME": str(tmp_path),
            "XDG_CACHE_HOME": str(tmp_path),
            "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RAYCOMPILE_FALLBACK": "0",
            "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"),
            "GLOO_SOCKET_IFNAME": "lo",
            "RAY_TMPDIR": short,
        }
        done = subprocess.run(
            command, cwd=EXAMPLES, env=os.environ | own | env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
        return done

    yield run
    shutil.rmtree(short, ignore_errors=True)
