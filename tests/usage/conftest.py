import os
import subprocess
import sys
import textwrap

import pytest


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
