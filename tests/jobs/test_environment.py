"""Which variables travel with a job."""

import mmap
import re
from pathlib import Path

import pytest

from raycompile.jobs import environment, variable_names
from raycompile.jobs.places import Places
from raycompile.jobs.toolchain import Toolchain
from raycompile.workers.handler import build_environment

# Variables that Triton or torch's compiler reads, and that are not sent. Those that are sent are in
# raycompile/jobs/variable_names.py.
NOT_SENT = {
    "places on this machine, and its caches": """
        CC CONDA_EXE CONDA_PREFIX CPLUS_INCLUDE_PATH CUDACXX CUDA_HOME CUDA_PATH CXX FLYDSL_RUNTIME_CACHE_DIR
        HIP_PATH LC_ALL LD_LIBRARY_PATH LEVEL_ZERO_V1_SDK_PATH OMP_PREFIX ONEAPI_ROOT PATH PYTHONHOME
        PYTHONPATH ProgramFiles ROCM_PATH TORCHINDUCTOR_CACHE_DIR TORCHINDUCTOR_REDIS_HOST
        TORCHINDUCTOR_REDIS_PORT TORCHINDUCTOR_REDIS_URL TORCH_CUSTOM_PYTHONPATH TRITON_CACHE_AUTOTUNING
        TRITON_CACHE_DIR TRITON_CACHE_MANAGER TRITON_CUDACRT_PATH TRITON_CUDART_PATH TRITON_CUOBJDUMP_PATH
        TRITON_CUPTI_LIB_BLACKWELL_PATH TRITON_CUPTI_LIB_PATH TRITON_DUMP_DIR TRITON_HOME
        TRITON_HSA_RUNTIME_LIBRARY TRITON_HSA_RUNTIME_PATH TRITON_LIBCUDA_PATH TRITON_LIBHIP_PATH
        TRITON_NVDISASM_PATH TRITON_OVERRIDE_DIR TRITON_REDIS_HOST TRITON_REDIS_KEY_FORMAT TRITON_REDIS_PORT
        TRITON_REMOTE_CACHE_BACKEND TRITON_ROCPROFILER_SDK_INCLUDE_PATH TRITON_ROCPROFILER_SDK_LIBRARY
        TRITON_ROCPROFILER_SDK_LIB_PATH TRITON_ROCTRACER_LIBRARY TRITON_ROCTRACER_LIB_PATH
        TRITON_ROCTX_LIBRARY TRITON_ROCTX_LIB_PATH WINDOWS_CUDA_HOME
    """,
    "how this process runs, profiles or tests kernels": """
        AOTI_RUNTIME_CHECK_INPUTS CUBLAS_WORKSPACE_CONFIG CUDA_VISIBLE_DEVICES DISABLE_SUBPROCESS
        HIP_VISIBLE_DEVICES INDUCTOR_TEST_DISABLE_FRESH_CACHE KMP_DUPLICATE_LIB_OK MAST_HPC_JOB_NAME NUM_GPUS
        NUM_PROCS PYTEST_XDIST_WORKER PYTEST_XDIST_WORKER_COUNT PYTORCH_KEEP_TMPDIR ROLE_RANK
        TORCHINDUCTOR_COMPILE_THREADS TORCHINDUCTOR_COMPILE_WORKER_WAIT_TIMEOUT
        TORCHINDUCTOR_COMPILE_WORKER_WATCHDOG_INTERVAL TORCHINDUCTOR_WINDOWS_TESTS
        TORCHINDUCTOR_WORKER_LOGPATH TORCHINDUCTOR_WORKER_START TORCHINDUCTOR_WORKER_SUPPRESS_LOGGING
        TORCH_COMPILE_WORKER_MODE TORCH_TNT_IN_USE TORCH_WARM_POOL TRITON_CI_CACHE_PHASE
        TRITON_CI_COMPILE_TRACE_DIR TRITON_ENABLE_HW_TRACE TRITON_ENABLE_NVTX TRITON_PRINT_AUTOTUNING
        TRITON_PROFILE_BUFFER_SIZE TRITON_PROFILE_METRIC_BUFFER_SIZE TRITON_PROTON_DISABLE
        TRITON_TEST_JUNIT_DIR TRITON_TEST_NUM_GPUS TRITON_TEST_PROCESS_TIMEOUT TRITON_TEST_VISIBLE_GPUS
        TRITON_WARMUP_COMPILER_WORKER TRITON_WARMUP_COORDINATOR TRITON_WARMUP_DEBUG WARMUP_PROCS
    """,
    "read only by Dynamo, by other back ends, or by build commands that the driver puts together": """
        COMPILE_ONLY FLYDSL_COMPILE_ONLY FLYDSL_GPU_ARCH HALIDE_INCLUDE HALIDE_LIB HSA_OVERRIDE_GFX_VERSION
        PYTORCH_JIT PYTORCH_ROCM_ARCH TORCH_BISECT_BACKEND TORCH_BISECT_MAX TORCH_BISECT_SUBSYSTEM
        TORCH_COMPILE_BACKEND TORCH_CUDA_ARCH_LIST TORCH_INDUCTOR_INSTALL_GXX TVM_SCHEDULER
    """,
    "dumps and logs": """
        FX_GRAPH_SHOW_DEVICE FX_GRAPH_SHOW_META FX_GRAPH_SHOW_STRIDE HALIDE_REPRO
        INDUCTOR_WRITE_SCHEDULER_GRAPH PYTORCH_GEN_PATTERNS PYTORCH_MATCHER_LOGLEVEL TORCH_COMPILE_DEBUG
        TORCH_FAKE_TENSOR_DEBUG XLA_HLO_DEBUG
    """,
    "defaults of options, which a graph's job carries": """
        AOTINDUCTOR_RAISE_ERROR_ON_IGNORED_OPTIMIZATION AOTINDUCTOR_REPRO_LEVEL DUMP_AOTI_MINIFIER
        INDUCTOR_CK_BACKEND_GENERATE_TEST_RUNNER_CODE INDUCTOR_CUDA_BACKEND_GENERATE_TEST_RUNNER_CODE
        INDUCTOR_DOT_GRAPH_SHAPE_SVG INDUCTOR_LOG_URL_FOR_GRAPH_XFORM INDUCTOR_ORIG_FX_GRAPH
        INDUCTOR_ORIG_FX_SVG INDUCTOR_POST_FUSION_GRAPH INDUCTOR_POST_FUSION_SVG INDUCTOR_PROVENANCE
        LOG_AUTOTUNE_RESULTS LOG_TLPARSE PARTITIONER_MEMORY_BUDGET_PARETO PARTITIONER_MEMORY_BUDGET_PARETO_DIR
        PT2_COMPILE_ID_PREFIX TORCHEXPORT_EXTENDED_DEBUG_CURRENT_LOC TORCH_CACHING_PRECOMPILE
        TORCH_COMPILER_COLLECTIVES TORCH_COMPILE_CACHE_KEY_TAG TORCH_COMPILE_CPROFILE
        TORCH_COMPILE_DEBUG_EXTEND TORCH_COMPILE_DEBUG_MAX_EVENTS TORCH_COMPILE_DEBUG_SAVE_REAL
        TORCH_COMPILE_DISABLE TORCH_COMPILE_DYNAMIC_SOURCES TORCH_COMPILE_DYNAMIC_VALUES
        TORCH_COMPILE_DYNAMO_PROFILER TORCH_COMPILE_GRAPH_FORMAT TORCH_COMPILE_JOB_ID
        TORCH_COMPILE_ON_ONE_RANK TORCH_COMPILE_OVERRIDE_BACKENDS TORCH_COMPILE_OVERRIDE_DYNAMO_CONFIGS
        TORCH_COMPILE_OVERRIDE_INDUCTOR_CONFIGS TORCH_COMPILE_REPLAY_RECORD TORCH_COMPILE_STATIC_SOURCES
        TORCH_COMPILE_STICKY_PGO_READ TORCH_COMPILE_STICKY_PGO_WRITE TORCH_COMPILE_UNBACKED_SOURCES
        TORCH_COMPILE_USE_LAZY_GRAPH_MODULE TORCH_CUDAGRAPH_GC TORCH_DYNAMO_AUTOMATIC_DYNAMIC_LOCAL_PGO
        TORCH_DYNAMO_AUTOMATIC_DYNAMIC_REMOTE_PGO TORCH_DYNAMO_AUTOMATIC_DYNAMIC_SHAPES
        TORCH_DYNAMO_DO_NOT_EMIT_RUNTIME_ASSERTS TORCH_DYNAMO_GC_GEN2_THRESHOLD_DURING_COMPILE
        TORCH_DYNAMO_RUN_GC_AFTER_COMPILE TORCH_ENRICH_RPOFILER_STACK_TRACE TORCH_FAKE_TENSOR_DISPATCH_CACHE
        TORCH_FAKE_TENSOR_DISPATCH_CACHE_CROSSCHECK TORCH_STRICT_PRECOMPILE UNSAFE_SKIP_FSDP_MODULE_GUARDS
    """,
}

COMPILER_FOLDERS = (
    "_inductor _functorch _dynamo _subclasses _decomp _prims _refs _higher_order_ops compiler fx"
)
READ_IN_PYTHON = re.compile(
    r"""(?:env\w*|environ\.get)\s*[(\[=][\s\[]*["']([A-Z]\w\w+)["']"""
    r"""|["']([A-Z]\w+)["']\s+(?:not\s+)?in\s+os\.environ"""
    r"""|["']((?:TORCHINDUCTOR|TORCHDYNAMO)_\w*[A-Z0-9])["']"""
)
SECRETS = dict.fromkeys(
    (
        *("TRITON_API_KEY", "TRITON_SERVER_PATH", "MLIR_TOKEN", "LLVM_CI_TOKEN", "DISABLE_AUTH_PASSWORD"),
        *("TORCHINDUCTOR_S3_SECRET", "TORCHINDUCTOR_REDIS_URL", "TORCHDYNAMO_KEY", "AOT_KEY", "ATEN_KEY"),
    ),
    "hunter2",
)


def read_in_python(files):
    matches = (found for file in files for found in READ_IN_PYTHON.findall(file.read_text(errors="replace")))
    return set(map("".join, matches))


def undecided(names, kind):
    not_sent = set(" ".join(NOT_SENT.values()).split())
    assert not not_sent & (variable_names.TRITON | variable_names.GRAPH)
    return sorted(names - not_sent - environment.travelling(kind, dict.fromkeys(names, "1")).keys())


def test_each_variable_that_this_triton_reads_is_sent_or_known_to_stay():
    knobs = pytest.importorskip("triton.knobs")
    root = Path(knobs.__file__).parent
    names = read_in_python(root.rglob("*.py"))
    for group in vars(knobs).values():  # Some of their names are put together.
        if isinstance(group, knobs.base_knobs):
            names |= {knob.key for knob in group.knob_descriptors.values()}
    for header in root.rglob("GetEnv.h*"):
        names |= set(re.findall(r'"([A-Z]\w+)",', header.read_text()))
    assert {"TRITON_DEBUG", "TRITON_PTXAS_PATH"} <= names
    assert undecided(names, "triton") == []


def test_each_variable_that_this_torchs_compiler_reads_is_sent_or_known_to_stay():
    root = Path(Places.here().torch)
    names = read_in_python(file for it in COMPILER_FOLDERS.split() for file in (root / it).rglob("*.py"))
    assert {"TORCHINDUCTOR_MAX_AUTOTUNE", "TORCHINDUCTOR_AUTOGRAD_CACHE", "TORCH_WARM_POOL"} <= names
    assert undecided(names - variable_names.TRITON, "graph") == []  # Those go with its kernels.


@pytest.mark.slow
def test_so_is_each_that_steers_how_its_libraries_decompose_an_operator():
    names = set()
    for library in Path(Places.here().torch).glob("lib/libtorch_c*.so"):
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            for prefix in (b"TORCH_CUDNN_", b"TORCH_LINEAR_", b"ATEN_CPU_"):
                names |= {it.decode() for it in re.findall(prefix + rb"[A-Z0-9_]+(?=\0)", content)}
    assert "ATEN_CPU_CAPABILITY" in names
    assert undecided(names, "graph") == []


def test_a_secret_that_looks_like_a_compilers_variable_is_in_no_toolchain(monkeypatch):
    pytest.importorskip("triton")
    from raycompile.graph.remote import actors_toolchain
    from raycompile.kernels import triton_jobs

    for name, value in {**SECRETS, "TRITON_DEBUG": "1", "TORCH_LINEAR_FLATTEN_3D": "1"}.items():
        monkeypatch.setenv(name, value)
    for toolchain, needed in [
        (triton_jobs.toolchain(), "TRITON_DEBUG"),
        (actors_toolchain.describe(None), "TORCH_LINEAR_FLATTEN_3D"),
    ]:
        assert (needed in dict(toolchain.env), "hunter2" in repr(toolchain)) == (True, False)


@pytest.mark.parametrize(
    ("kind", "dropped", "kept"),
    [
        ("triton", ["TRITON_DEBUG", "TRITON_NEW_SWITCH", "PTXAS_OPTIONS"], "TRITON_LIBCUDA_PATH"),
        ("graph", ["TORCHINDUCTOR_NEW_SWITCH", "TENSORIFY_PYTHON_SCALARS"], "TORCHINDUCTOR_WORKER_START"),
    ],
)
def test_a_workers_own_switches_do_not_count_even_if_we_do_not_know_them(monkeypatch, kind, dropped, kept):
    for name in (*dropped, kept):
        monkeypatch.setenv(name, "1")
    env = build_environment(Toolchain.describe(kind, [], {}, Places.here()), Places.here())
    assert env.keys() & {*dropped, kept} == {kept}
