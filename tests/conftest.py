import dataclasses
import logging
import os
import secrets
import subprocess
import sys
import tempfile

import pytest
from hypothesis import settings

import raycompile
from raycompile.cluster.sidecar.private_instance import RAY_ENV
from raycompile.report.counters import counters
from raycompile.report.write_recording import recorder
from raycompile.settings import Settings
from tests.support.cluster import SHARED_TEMP, LocalCluster
from tests.support.tiny_jobs import TinyJobs

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# Probing the CPU's ISAs takes each process longer than most tests do. torch reads this as it is imported.
NO_PROBES = "TORCHINDUCTOR_VEC_ISA_OK"
os.environ[NO_PROBES] = "1"


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """No test sees the developer's cluster or caches, and any Ray that one starts stays on loopback."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [
            name for name in os.environ if name.startswith(("RAY", "TORCHINDUCTOR_", "TRITON_CACHE"))
        ]:
            patch.delenv(name)
        folder = tmp_path_factory.mktemp("environment")
        own = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_TMPDIR": folder, "XDG_CACHE_HOME": folder}
        own |= {NO_PROBES: 1, SHARED_TEMP: tempfile.gettempdir()}
        # It would outlast its test. Programs that the tests start do have one.
        patch.setattr("raycompile.frontend.warmup.head_start.request", lambda *_: None)
        for name, value in {**RAY_ENV, **own, "TORCHINDUCTOR_CACHE_DIR": folder / "inductor"}.items():
            patch.setenv(name, str(value))
        yield


@pytest.fixture(autouse=True)
def _fresh_counters_and_settings():
    counters.reset()
    recorder.reset()
    yield
    raycompile.configure(**dict.fromkeys(field.name for field in dataclasses.fields(Settings)))
    raycompile.disable()


@pytest.fixture(autouse=True)
def _same_random_numbers():
    """Tests that need no torch do not import it."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session")
def cluster():
    """One node, shared by the tests that do it no lasting harm."""
    with LocalCluster(cpus=min(8, len(os.sched_getaffinity(0)))) as running:
        yield running
        raycompile.shutdown()


@pytest.fixture
def new_cluster():
    """Starts clusters for this test alone."""
    started = []

    def start(*args, **kwargs):
        started.append(LocalCluster(*args, **kwargs))
        return started[-1]

    yield start
    raycompile.shutdown()
    for running in started:
        running.close()


@pytest.fixture
def tiny_jobs(tmp_path):
    """Real C++ jobs, for tests that need no torch."""
    raycompile.shutdown()  # An earlier test's client would report this test's counters to its own cluster.
    yield TinyJobs(tmp_path)
    raycompile.shutdown()


@pytest.fixture
def command():
    """Runs `raycompile` with these arguments, in a process of its own."""

    def run(*arguments, **env):
        program = [sys.executable, "-c", "from raycompile.cli import main; main()", *map(str, arguments)]
        return subprocess.run(
            program, env={**os.environ, "COLUMNS": "160", **env}, capture_output=True, text=True
        )

    return run


@pytest.fixture
def warnings_given(caplog):
    """Returns raycompile's warnings so far."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name.startswith("raycompile") and record.levelno >= logging.WARNING
    ]


@pytest.fixture
def empty_caches(tmp_path_factory, monkeypatch):
    """Empties Inductor's and Triton's caches. Returns a function that does so again."""
    import torch
    from torch._inductor.utils import clear_caches

    from raycompile.graph.caching import fingerprint

    # The tests' patches of Inductor, such as the simulated GPU, do not count as a user's.
    monkeypatch.setattr(fingerprint, "STOCK", {*fingerprint.STOCK, "tests"})

    def empty(on_the_cluster_too=True):
        if on_the_cluster_too:
            monkeypatch.setenv("TORCH_COMPILE_CACHE_KEY_TAG", tag := secrets.token_hex(8))
            torch.compiler.config.cache_key_tag = tag
        folder = tmp_path_factory.mktemp("caches")
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))
        monkeypatch.setenv("TRITON_CACHE_DIR", str(folder / "triton"))
        torch.compiler.reset()
        clear_caches()
        counters.reset()
        return folder

    empty()
    return empty


@pytest.fixture
def with_probes(monkeypatch):
    """Inductor probes the CPU, here and in new processes, as it does for users."""
    from torch._inductor import config

    monkeypatch.delenv(NO_PROBES)
    with config.patch({"cpp.vec_isa_ok": None}):
        yield


@pytest.fixture
def new_machine(empty_caches):
    """Returns a function that leaves only the store warm."""
    from torch._dynamo.utils import counters as torch_counters

    def start():
        raycompile.shutdown()
        empty_caches(on_the_cluster_too=False)
        torch_counters.clear()

    return start


@pytest.fixture
def on_cluster(cluster, empty_caches):
    """Compiles go to the shared cluster, and anything that it does not do is an error."""
    raycompile.configure(address=cluster.address, fallback=False, worker_wait_s=120)


@pytest.fixture
def every_graph_is_sent(monkeypatch):
    """To a graph actor, however small it is."""
    for name in ("LEAST_S_IF_ASKED_FOR", "LEAST_S_IF_SHARED", "LEAST_S_ALONE"):
        monkeypatch.setattr(f"raycompile.graph.placement.{name}", 0)


@pytest.fixture
def sent_graph_jobs(monkeypatch):
    """Each graph job, as it is sent."""
    from raycompile.graph.remote.sent_job import SentJob

    jobs, send = [], SentJob._send
    monkeypatch.setattr(SentJob, "_send", lambda sent, job: jobs.append(job) or send(sent, job))
    return jobs


@pytest.fixture
def traced_only():
    """Graphs are cut, traced and linked in this process, and run as ATen graphs."""
    from tests.support.no_codegen import no_codegen

    with no_codegen():
        yield


@pytest.fixture
def fake_h100():
    import torch

    from tests.support import fake_gpu

    pytest.importorskip("triton")
    if torch.cuda.is_available() and "tests.support.cuda_stub" not in sys.modules:
        pytest.skip("this machine has a real GPU")
    with pytest.MonkeyPatch.context() as patch:
        forget = fake_gpu.install(patch, has_cuda_stub="tests.support.cuda_stub" in sys.modules)
        yield
    forget()


@pytest.fixture
def built_here(monkeypatch):
    """The binaries that ptxas made in this process, whatever the counters say."""
    from triton.backends.nvidia.compiler import CUDABackend

    names = []
    original = CUDABackend.make_cubin

    def make_cubin(backend, source, metadata, *args):
        names.append(metadata["name"])
        return original(backend, source, metadata, *args)

    monkeypatch.setattr(CUDABackend, "make_cubin", make_cubin)
    return names


@pytest.fixture
def faulty_ptxas(tmp_path, monkeypatch):
    """Returns a function that makes ptxas run a line of shell first, for PTX that has the given text."""

    def install(text, fault):
        from triton.backends.nvidia.compiler import get_ptxas

        from raycompile.kernels.triton_jobs import choose_tools

        choose_tools()
        script = tmp_path / "ptxas"
        check = f'for a; do case "$a" in *.ptx) if grep -q "{text}" "$a"; then {fault}; fi;; esac; done'
        script.write_text(f'#!/bin/sh\n{check}\nexec {get_ptxas(90).path} "$@"\n')
        script.chmod(0o755)
        for variable in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):  # Triton 3.9 reads the second.
            monkeypatch.setenv(variable, str(script))

    return install


@pytest.fixture
def timing_log(cluster):
    from tests.support.fake_timing import TimingLog

    (timing_log := TimingLog(cluster.folder)).reset()
    yield timing_log
    timing_log.reset()


@pytest.fixture
def one_rank(monkeypatch):
    from torch import distributed

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 2**14)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()
