"""The instance that starts when there is no cluster."""

import contextlib
import importlib.metadata
import ipaddress
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

import raycompile
from tests.support.cluster import (
    OWN_NETWORK,
    UNSHARE,
    can_hide_folders,
    eventually,
    is_alive,
    named,
    send,
    stalling_workers,
)
from tests.support.tiny_jobs import answer


@pytest.fixture
def plain_env(tmp_path):
    """A user's environment, which does nothing to keep Ray on loopback."""
    (tmp_path / "home").mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY")}
    return {**env, "HOME": str(tmp_path / "home"), "RAY_TMPDIR": str(tmp_path)}


def keeper_of(run):
    (supervisor,) = named(
        psutil.Process(run.builder).parents(), "raycompile.cluster.sidecar.private_instance"
    )
    return supervisor


def links_of(process):
    """Nothing for one that has ended since it was listed."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.net_connections()
    return []


def test_it_is_shared_hidden_from_others_and_gone_after_its_last_user(tiny_jobs, plain_env):
    from ray._private.services import _find_address_from_flag

    script = "print(answer(tiny_jobs.submit(int(sys.argv[1]))), flush=True); input()"
    with contextlib.ExitStack() as stack:
        first, second = (
            stack.enter_context(
                subprocess.Popen([*tiny_jobs.script(script), n], stdin=-1, stdout=-1, env=plain_env)
            )
            for n in "12"
        )
        assert (first.stdout.readline(), second.stdout.readline()) == (b"1\n", b"2\n")
        (supervisor,) = {keeper_of(run) for run in tiny_jobs.runs()}
        processes = [supervisor, *supervisor.children(recursive=True)]
        processes += [child for user in (first, second) for child in psutil.Process(user.pid).children()]
        (gcs,) = named(processes, "gcs_server ")
        folder = Path(gcs.environ()["RAY_TMPDIR"])

        hosts = [ipaddress.ip_address(link.laddr.ip) for one in processes for link in links_of(one)]
        assert hosts
        assert all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)

        (port,) = {link.laddr.port for link in gcs.net_connections() if link.status == psutil.CONN_LISTEN}
        with pytest.raises(raycompile.ClusterUnavailableError, match="token"):
            tiny_jobs.submit(3, address=f"127.0.0.1:{port}").result(60)

        # `ray.init("auto")` joins one of these. It is not called, since other tests have clusters too.
        assert not any(address.endswith(f":{port}") for address in _find_address_from_flag("--gcs-address"))

        first.kill()
        with pytest.raises(TimeoutError):
            eventually(lambda: not is_alive(gcs), 5)
        second.communicate(b"\n")
    eventually(lambda: not any(map(is_alive, processes)) and not folder.exists(), 20)
    assert list(Path(plain_env["HOME"]).iterdir()) == []


@pytest.mark.slow
def test_a_worker_that_is_still_starting_ends_with_it(tiny_jobs, plain_env):
    """Such a worker does not notice that Ray has gone, and would make the instance's folder again."""
    env = plain_env | stalling_workers(stalled := tiny_jobs.folder / "stalled")
    script = tiny_jobs.script("tiny_jobs.submit(1, HANG); input()")
    with subprocess.Popen(script, stdin=-1, env=env) as user:
        supervisor = keeper_of(tiny_jobs.running(1))
        stalled.mkdir()
        send(named(supervisor.children(recursive=True), "ray::CompileActor"), signal.SIGKILL)
        workers = eventually(lambda: [psutil.Process(int(it.name)) for it in stalled.iterdir()])
        user.communicate(b"\n")
    eventually(lambda: not is_alive(supervisor))
    eventually(lambda: not any(map(is_alive, workers)), 10)


@pytest.mark.skipif(not shutil.which("strace") or os.getuid(), reason="needs strace and root")
@pytest.mark.slow
def test_it_contacts_nothing_outside(tiny_jobs, plain_env):
    """In a network of its own, so that even a failure of this test reaches nobody."""
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,sendto,bind,listen",
        "-o",
        tiny_jobs.folder / "trace",
    ]
    script = tiny_jobs.script("assert answer(tiny_jobs.submit(1)) == 1")
    subprocess.run([*OWN_NETWORK, *trace, *script], env=plain_env, check=True, timeout=120)
    lines = (tiny_jobs.folder / "trace").read_text()
    if importlib.metadata.version("ray").startswith("2.52."):
        # It finds a free port by binding it on every address, in a thread that never listens.
        listeners = set(re.findall(r"(?m)^(\d+) +listen\(", lines))
        assert listeners
        on_every_address = r'(?m)^(\d+) +bind\(.*"0\.0\.0\.0".*'
        lines = re.sub(on_every_address, lambda call: call[0] if call[1] in listeners else "", lines)
    calls = re.findall(r'htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"(.+?)"', lines)
    assert len(calls) > 10
    assert {host for _, host in calls} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "53" not in {port for port, _ in calls}


@pytest.mark.skipif(not can_hide_folders(), reason="needs mount namespaces")
@pytest.mark.slow
def test_it_works_with_a_small_dev_shm_a_read_only_tmp_and_an_awkward_tmpdir(tiny_jobs, plain_env):
    (temp := tiny_jobs.folder / ("it's löng: $a,b;" * 10)).mkdir()
    mounts = 'mount -t tmpfs -o size=64m none /dev/shm; mount --bind "$0" "$0"; '
    mounts += "mount --rbind /tmp /tmp; mount -o remount,bind,ro /tmp; "
    small = [*UNSHARE, "sh", "-ec", mounts + 'exec "$@"', tiny_jobs.folder]
    script = tiny_jobs.script("assert answer(tiny_jobs.submit(1)) == 1 == raycompile.stats().compiled_remote")
    subprocess.run([*small, *script], env={**plain_env, "TMPDIR": str(temp)}, check=True, timeout=120)
    eventually(lambda: [it.name for it in temp.iterdir()] == [f"raycompile-logs-{os.getuid()}"], 20)


@pytest.mark.slow
def test_it_is_started_again_after_it_dies(tiny_jobs):
    assert answer(tiny_jobs.submit(1)) == 1
    send(named(keeper_of(tiny_jobs.running(1)).children(), "gcs_server "), signal.SIGKILL)
    assert answer(tiny_jobs.submit(2, "sleep 2")) == 2
    assert (raycompile.stats().compiled_remote, raycompile.stats().compiled_local) == (2, 0)


@pytest.mark.parametrize("part", ["gcs_server ", "raycompile-node "])
@pytest.mark.slow
def test_it_starts_although_a_part_of_it_gets_no_time_for_longer_than_ray_would_wait(
    tiny_jobs, part, monkeypatch
):
    monkeypatch.setenv("SLURM_JOB_ID", str(tiny_jobs.folder))  # It is to share no other test's instance.
    build = tiny_jobs.submit(1, worker_wait_s=150)
    deadline, found = time.monotonic() + 60, []
    while not found and time.monotonic() < deadline:  # `eventually` looks too seldom to catch its start.
        found = named(psutil.Process().children(recursive=True), part)
    send(found, signal.SIGSTOP)
    time.sleep(40)
    send(found, signal.SIGCONT)
    assert answer(build) == 1
    assert (found[0].is_running(), raycompile.stats().compiled_remote) == (True, 1)


def test_a_host_with_no_core_to_spare_starts_none_and_still_uses_the_store(tiny_jobs, plain_env):
    script = tiny_jobs.script("""
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
from raycompile.client.calls import NoAnswerError
from raycompile.jobs.questions import Claim
from raycompile.jobs.store_spec import StoreSpec
claim = registry.client_for(Settings().cluster).call(Claim("a tuning decision"))
assert isinstance(claim.exception(30), NoAnswerError)
for _ in range(2):
    assert answer(tiny_jobs.submit(1, fallback=True, store=StoreSpec("", True, None))) == 1
    assert [it.children() for it in sidecars()] == [[]]
    raycompile.shutdown()
print(raycompile.stats().fallback_reasons, raycompile.stats().cache_hits)
""")
    env = plain_env | {"XDG_CACHE_HOME": str(tiny_jobs.folder)}
    done = subprocess.run(script, env=env, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("{'no_spare_core': 1} 1\n", "")


def test_a_host_with_few_cores_starts_one_only_for_much_work_and_then_shares_it(tiny_jobs, plain_env):
    (tiny_jobs.folder / "sitecustomize.py").write_text(
        "from raycompile.system import machine\nmachine.cores_per_rank = lambda: 4"
    )
    script = tiny_jobs.script("""
from raycompile.client.client import Client
from raycompile.jobs.protocol import StartWorkers
from raycompile.jobs.questions import Claim
client = registry.client_for(Settings().cluster)
client.warm(StartWorkers(tiny_jobs.toolchain, 1))
assert client.call(Claim("a tuning decision")).exception(30)
assert answer(tiny_jobs.submit(1, fallback=True)) == 1
assert [it.children() for it in sidecars()] == [[]]

client.warm(StartWorkers(tiny_jobs.toolchain, 1, is_worth_a_cluster=True))
eventually(lambda: client.status and client.status.workers.get(tiny_jobs.toolchain), 100)
assert answer(tiny_jobs.submit(2, fallback=True)) == 2
print(raycompile.stats().fallback_reasons, raycompile.stats().compiled_remote)

(another := Client(Settings().cluster)).warm(StartWorkers(tiny_jobs.toolchain, 1))
eventually(lambda: another.is_up)
another.close(10)
""")
    # A job of its own does not find another test's instance.
    env = plain_env | {"PYTHONPATH": str(tiny_jobs.folder), "SLURM_JOB_ID": str(os.getpid())}
    done = subprocess.run(script, env=env, capture_output=True, text=True, timeout=200)
    assert (done.stdout, done.stderr) == ("{'no_spare_core': 1} 1\n", "")
