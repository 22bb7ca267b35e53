"""Which environment variables travel with a job. A worker's own values for them never count."""

from collections.abc import Mapping

from raycompile.jobs import variable_names

ENABLE_VARIABLE = "RAYCOMPILE_ENABLE"

GPU_MODEL_VARIABLE = "RAYCOMPILE_GPU_MODEL"
"""In the toolchain of a GPU's graphs. A graph actor needs the model before it imports torch."""

_SENT = {
    "cpp": variable_names.CPP,
    "triton": variable_names.TRITON,
    "tuning": variable_names.TRITON,
    "graph": variable_names.GRAPH,
}

# A worker drops its own variables with these prefixes, so that a switch that we do not know is unset there.
_TRITON_PREFIXES = ("TRITON_", "MLIR_", "LLVM_", "NVPTX_", "AMDGCN_", "DISABLE_")
_GRAPH_PREFIXES = ("TORCHINDUCTOR_", "TORCHDYNAMO_", "TORCH_CUDNN_", "TORCH_LINEAR_", "AOT_", "ATEN_")

# It keeps these, which belong to the machine. They say where caches and drivers are, and change no binary.
_TRITON_LOCAL_PREFIXES = (
    "TRITON_HOME",
    "TRITON_REDIS_",
    "TRITON_DUMP_DIR",
    "TRITON_OVERRIDE_DIR",
    "TRITON_LIBCUDA_PATH",
    "TRITON_LIBHIP_PATH",
    "TRITON_CUDACRT_PATH",
    "TRITON_CUDART_PATH",
    "TRITON_CUPTI_",
    "TRITON_HSA_",
    "TRITON_ROC",
    "TRITON_CUOBJDUMP_PATH",
    "TRITON_NVDISASM_PATH",
)
_GRAPH_LOCAL_PREFIXES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCHINDUCTOR_COMPILE_THREADS",
    "TORCHINDUCTOR_WORKER_",
    "TORCHINDUCTOR_REDIS_",
)


def travelling(kind: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that are sent with a job of this kind."""
    return {name: environ[name] for name in environ if name in _SENT[kind]}


def staying(kind: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that a worker keeps from its own machine, less Triton's cache settings and our switch."""
    return {
        name: value
        for name, value in environ.items()
        if not _may_affect(kind, name)
        and not name.startswith(("TRITON_CACHE_", "TRITON_REMOTE_", ENABLE_VARIABLE))
    }


def _may_affect(kind: str, name: str) -> bool:
    if name in _SENT[kind]:
        return True
    if kind == "graph":
        return name.startswith(_GRAPH_PREFIXES) and not name.startswith(_GRAPH_LOCAL_PREFIXES)
    return kind != "cpp" and name.startswith(_TRITON_PREFIXES) and not name.startswith(_TRITON_LOCAL_PREFIXES)
