"""Nothing but the package itself is uploaded, whatever the user's environment asks of Ray."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import raycompile

# Ray would upload a helper's working folder, which is "/". This stops any process before it lists a folder
# for an upload, unless that folder is the package. No test here may start anything without it.
TRIPWIRE = """
import sys, traceback

def stop_uploads(event, arguments):
    if event not in ("os.scandir", "os.listdir") or str(arguments[0]).startswith({package!r}):
        return
    if any(frame.f_code.co_name == "_dir_travel" for frame, _ in traceback.walk_stack(sys._getframe())):
        with open({log!r}, "a") as log:
            log.write(f"{{arguments[0]}}\\n")
        raise RuntimeError("the tripwire stopped an upload")

sys.addaudithook(stop_uploads)

def upload_working_folder(runtime_env):
    return {{**(runtime_env or {{}}), "working_dir": "."}}
"""
# The second argument is the excludes in Ray 2.52, and later whether to read .gitignore.
UPLOAD = "from ray._private.runtime_env import packaging; packaging.get_uri_for_directory('.', [])"


def find_uv():
    beside_this_venv = Path(sys.prefix).with_name("uv") / "bin"  # Where the Makefile installs it.
    return shutil.which("uv") or shutil.which("uv", path=beside_this_venv) or pytest.skip("needs uv")


@pytest.fixture
def run_watched(tmp_path):
    """Returns a function that runs a command in a project, and checks that it set out to upload nothing."""
    log, site, project = (tmp_path / name for name in ("uploads", "site", "project"))
    site.mkdir()
    project.mkdir()
    (site / "sitecustomize.py").write_text(TRIPWIRE.format(package=raycompile.__path__[0], log=str(log)))
    (project / "pyproject.toml").write_text('[project]\nname = "user"\nversion = "1"\n')
    env = os.environ | {"PYTHONPATH": f"{site}:{os.getcwd()}", "UV_PYTHON": sys.executable}
    env |= {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(tmp_path / "uv")}

    # The proof that the tripwire works only hashes the project. It starts no Ray.
    subprocess.run([sys.executable, "-c", UPLOAD], env=env, cwd=project, capture_output=True)
    assert log.read_text().strip() == str(project)
    log.unlink()

    def run(command, **more_env):
        done = subprocess.run(command, env=env | more_env, cwd=project, timeout=120)
        assert not log.exists(), log.read_text()
        assert done.returncode == 0

    return run


@pytest.mark.parametrize("is_private", [True, False], ids=["private", "joined"])
@pytest.mark.slow
def test_under_uv_run_and_with_a_runtime_env_hook(tiny_jobs, cluster, run_watched, is_private):
    """Ray turns to the hook once it is told to ignore uv, so one run covers both."""
    tiny_jobs.address = "local" if is_private else cluster.address
    script = tiny_jobs.script("assert answer(tiny_jobs.submit(1)) == 1 == raycompile.stats().compiled_remote")
    hook = "sitecustomize.upload_working_folder"
    run_watched([find_uv(), "run", "--no-sync", *script], RAY_RUNTIME_ENV_HOOK=hook)


@pytest.mark.slow
def test_a_jobs_py_executable_comes_with_the_folder_that_the_job_uploaded(tiny_jobs, new_cluster, tmp_path):
    """Ray gives a job under `uv run` these two fields. The script stands for uv, which needs the project."""
    cluster = new_cluster(1)
    (project := tmp_path / "project").mkdir()
    (project / "python.sh").write_text(f'TEST_NODE=in-project exec {sys.executable} "$@"\n')
    runtime_env = {"working_dir": str(project), "py_executable": "sh python.sh"}
    script = f"import ray; ray.init({cluster.address!r}, runtime_env={runtime_env})\n"
    script += "assert answer(tiny_jobs.submit(1, worker_wait_s=30)) == 1"
    env = os.environ | {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    subprocess.run(tiny_jobs.script(script), env=env, check=True, timeout=120)
    assert tiny_jobs.running(1).node == "in-project"
