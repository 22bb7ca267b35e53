"""C++ kernels, on real actors."""

import collections
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from torch._inductor import config, cpu_vec_isa, select_algorithm
from torch._inductor.codecache import CppPythonBindingsCodeCache
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.exc import CppCompileError

import raycompile
from raycompile.compilation import context
from raycompile.compilation.builds import Builds
from raycompile.compilation.compilation import Compilation
from raycompile.compilation.store_client import StoreClient
from raycompile.frontend import features
from raycompile.frontend.warmup import cpu
from raycompile.frontend.warmup.moments import Warmup
from raycompile.jobs import archive
from raycompile.kernels import cpp_jobs, cpu_isa
from raycompile.settings import resolve
from raycompile.store.store import Store
from tests.support import kernels
from tests.support.checks import assert_all_built_by_actors
from tests.support.cluster import eventually

pytestmark = pytest.mark.usefixtures("on_cluster")

KERNEL = """
#include <torch/csrc/inductor/cpp_prefix.h>
extern "C" void kernel(float* out) { out[0] = %s; }
"""


@pytest.fixture(autouse=True)
def _hooks():
    assert not features.install().missing


@pytest.fixture
def jobs(monkeypatch):
    sent = []
    submit = Builds.submit
    monkeypatch.setattr(
        Builds,
        "submit",
        lambda self, job, *args, **how: sent.append(job) or submit(self, job, *args, **how),
    )
    return sent


def check(function, *inputs, **options):
    compiled = torch.compile(function, backend="raycompile", options=options)
    with torch.no_grad():
        torch.testing.assert_close(compiled(*inputs), function(*inputs))


def test_kernels_go_out_during_codegen_and_only_once(monkeypatch, jobs):
    sent_by_then = []
    generate = PythonWrapperCodegen.generate
    monkeypatch.setattr(
        PythonWrapperCodegen, "generate", lambda *args: sent_by_then.extend(jobs) or generate(*args)
    )
    check(lambda x: (x.sin() @ x).cos(), torch.randn(16, 16))
    assert len(jobs) == raycompile.stats().compiled_remote == 2
    assert sent_by_then == jobs


def test_the_header_that_is_made_ahead_is_the_one_that_kernels_use(monkeypatch, jobs):
    headers = []
    monkeypatch.setattr(Warmup, "_start", lambda self, toolchain, header=None: headers.append(header))
    check(kernels.pointwise, torch.randn(100))
    (ahead,), (used,) = headers[0].build.steps, jobs[0].build.steps
    assert (headers[0].toolchain, ahead.header, ahead.flags) == (jobs[0].toolchain, used.header, used.flags)


@pytest.mark.skipif(not cpu_vec_isa.x86_isa_checker(), reason="Inductor probes only x86")
@pytest.mark.usefixtures("with_probes")
@pytest.mark.slow
def test_the_probes_run_beside_tracing(monkeypatch):
    threads = []
    monkeypatch.setattr(
        cpu_vec_isa.valid_vec_isa_list, "cache_info", lambda: type("Empty", (), {"currsize": 0})
    )
    monkeypatch.setattr(cpu_isa, "_verdicts", verdicts := {})
    put = StoreClient.put

    def note(store, kind, *args, **how):
        threads.extend([threading.current_thread()] if kind == "probes" else [])
        put(store, kind, *args, **how)

    monkeypatch.setattr(StoreClient, "put", note)
    cpu.start_probes(Compilation(resolve()))
    eventually(
        lambda: sum(it.done() for it in list(verdicts.values())) == len(cpu._if_all_probes_pass(None)[1]),
        200,
    )
    monkeypatch.setattr(StoreClient, "fetch", None)
    with context.entered(Compilation(resolve())):
        isa = cpu_vec_isa.VecAVX2()
        assert isa.check_build(isa._avx_code)
    assert threads
    assert threading.current_thread() not in threads


@pytest.mark.skipif(not cpu_vec_isa.x86_isa_checker(), reason="Inductor probes only x86")
@pytest.mark.usefixtures("with_probes")
@pytest.mark.slow
def test_on_a_cpu_with_amx_the_probes_and_flags_are_those_that_inductor_comes_to():
    """The CPU is simulated, in a process of its own, since Inductor remembers what it finds."""
    script = """
import torch
from torch._inductor import cpu_vec_isa
from raycompile.frontend.warmup import cpu
for name in ("avx512", "avx512_bf16", "vnni", "amx_tile", "amx_fp16"):
    setattr(torch.cpu, f"_is_{name}_supported", lambda: True)
torch.cpu._init_amx = lambda: True
isas, probes = cpu._if_all_probes_pass(None)
ahead, asked = {(probe.isa.build_arch_flags(), probe.code) for probe in probes}, set()
cpu_vec_isa.VecISA.check_build = lambda isa, code: asked.add((isa.build_arch_flags(), code)) or True
assert "amx" in isas[0].build_arch_flags() == cpu_vec_isa.pick_vec_isa().build_arch_flags()
assert ahead == asked, (ahead ^ asked)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def load_together(values):
    """More kernels than the one worker that may build them."""
    raycompile.configure(max_workers=1)
    with context.entered(Compilation(resolve())):
        submit = torch._inductor.async_compile.AsyncCompile.submit
        load = CppPythonBindingsCodeCache.load_pybinding_async
        loaders = [load(["float*"], KERNEL % value, submit_fn=submit) for value in values]
        for loader in loaders:
            try:
                loader()(out := torch.zeros(1))
                yield out.item()
            except CppCompileError as error:
                yield error


def test_kernels_that_share_a_compiler_run_each_get_their_own_library(empty_caches):
    folder = empty_caches()
    assert list(load_together(range(12))) == list(range(12))
    assert sum(b"batched_" in library.read_bytes() for library in folder.glob("*/*.main.so")) > 6
    assert_all_built_by_actors(12)

    raycompile.shutdown()
    empty_caches(on_the_cluster_too=False)
    assert (list(load_together([11])), raycompile.stats().cache_hits) == ([11], 1)


@pytest.mark.any_torch
@pytest.mark.slow
def test_one_bad_kernel_does_not_fail_the_others():
    *good, bad, last = load_together([0, 1, 2, 3, "undeclared", 5])
    assert [*good, last] == [0, 1, 2, 3, 5]
    assert "undeclared" in str(bad)
    assert raycompile.stats().retries > 1


@pytest.mark.parametrize("line", ["#define ONE 1", "#pragma GCC optimize 0", '#include "mine.h"'])
def test_a_kernel_that_could_alter_the_next_is_built_alone(monkeypatch, line):
    made = []
    with context.entered(Compilation(resolve())):
        for source in (KERNEL % 1, KERNEL % 1 + line):
            CppPythonBindingsCodeCache.load_pybinding_async(
                ["float*"], source, submit_fn=lambda task: made.append(cpp_jobs.job(task.args[1])[0])
            )
    assert [bool(job.batch) for job in made] == [True, False]


def test_a_library_that_does_not_load_is_rebuilt_here_and_in_the_store(
    empty_caches, tmp_path, warnings_given
):
    raycompile.configure(store=tmp_path / "store")
    folder = empty_caches()
    assert list(load_together([7])) == [7]
    raycompile.shutdown()

    (library,) = folder.glob("*/*.main.so")
    cut = library.read_bytes()[:5000]
    store = Store(str(tmp_path / "store"))
    ((name, _),) = store.entries(["kernels"])
    store.put(name, archive.pack({"output0.so": cut}), 10**9)
    for built in (1, 0):
        empty_caches(on_the_cluster_too=False)
        assert list(load_together([7])) == [7]
        raycompile.shutdown()
        stats = raycompile.stats()
        assert (stats.cache_hits, stats.compiled_remote, stats.compiled_local) == (1, built, 0)
    (warning,) = warnings_given()
    assert "cut short" in warning


@pytest.mark.any_torch
def test_a_library_that_another_rank_is_repairing_is_waited_for(empty_caches, warnings_given):
    first = empty_caches()
    assert list(load_together([8])) == [8]
    (whole,) = first.glob("*/*.main.so")
    library = empty_caches(on_the_cluster_too=False) / whole.relative_to(first)
    library.parent.mkdir()
    library.write_bytes(cut := whole.read_bytes()[:5000])

    with ThreadPoolExecutor() as threads, FileLock(f"{library}.repair"):
        loading = threads.submit(list, load_together([8]))
        eventually(warnings_given)
        assert not wait([loading], timeout=1).done
        assert library.read_bytes() == cut
        library.write_bytes(whole.read_bytes())
    assert loading.result() == [8]
    assert (raycompile.stats().compiled_remote, raycompile.stats().compiled_local) == (0, 0)


@pytest.mark.slow
def test_cpp_wrapper():
    check(kernels.two_kernels, torch.randn(8, 32), torch.randn(100), cpp_wrapper=True)
    assert_all_built_by_actors()


@pytest.mark.parametrize("python", [(3, 11, 7), (3, 12, 0)])
def test_a_candidate_that_times_out_is_skipped(monkeypatch, warnings_given, python):
    """Stock builds candidates ahead, on threads, except on early versions of Python 3.11."""
    version = collections.namedtuple("Version", "major minor micro")(*python)
    monkeypatch.setattr(select_algorithm, "sys", SimpleNamespace(**{**vars(sys), "version_info": version}))
    raycompile.configure(compile_timeout_s=0.01)
    with config.patch(freezing=True), torch.no_grad():
        check(
            torch.nn.Linear(64, 64, bias=False).eval(),
            torch.randn(32, 64),
            max_autotune=True,
            max_autotune_gemm_backends="CPP,ATEN",
        )
    assert "skipping a tuning candidate" in warnings_given()[0]
    assert (raycompile.stats().timeouts, raycompile.stats().compiled_local) == (1, 0)


@pytest.mark.slow
def test_max_autotune_builds_on_actors_and_times_here():
    with config.patch(freezing=True), torch.no_grad():
        model = torch.nn.Linear(64, 64).eval()
        check(model, torch.randn(32, 64), max_autotune=True, max_autotune_gemm_backends="CPP,ATEN")
    assert_all_built_by_actors()
    if torch.utils._triton.has_triton_package():
        assert (raycompile.stats().benchmarked_local, raycompile.stats().benchmarked_remote) == (2, 0)
