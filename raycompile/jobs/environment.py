"""Which environment variables travel with a job. A worker's own values for them never count."""

from collections.abc import Mapping

ENABLE_VARIABLE = "RAYCOMPILE_ENABLE"

GPU_MODEL_VARIABLE = "RAYCOMPILE_GPU_MODEL"
"""In the toolchain of a GPU's graphs. A graph actor needs the model before it imports torch."""

_TRITON_PREFIXES = (
    "TRITON_",
    "MLIR_",
    "LLVM_",
    "NVPTX_",
    "AMDGCN_",
    "DISABLE_",
    "USE_IR_LOC",
    "PTXAS_OPTIONS",
)

# These belong to the machine. They say where caches and drivers are, and change no binary.
_TRITON_LOCAL_PREFIXES = (
    "TRITON_CACHE_",
    "TRITON_HOME",
    "TRITON_REDIS_",
    "TRITON_REMOTE_",
    "TRITON_DUMP_DIR",
    "TRITON_OVERRIDE_DIR",
    "TRITON_LIBCUDA_PATH",
    "TRITON_LIBHIP_PATH",
    "TRITON_CUDACRT_PATH",
    "TRITON_CUDART_PATH",
    "TRITON_CUPTI_",
    "TRITON_CUOBJDUMP_PATH",
    "TRITON_NVDISASM_PATH",
)

_CPP = (
    "CPATH",
    "CPLUS_INCLUDE_PATH",
    "LIBRARY_PATH",
    "NVCC_CCBIN",
    "NVCC_PREPEND_FLAGS",
    "NVCC_APPEND_FLAGS",
)

# Most of these only give options their defaults, and a graph's job carries the options themselves.
_GRAPH_PREFIXES = ("TORCHINDUCTOR_", "TORCHDYNAMO_", "TORCH_CUDNN_", "TORCH_LINEAR_", "AOT_", "ATEN_")
_GRAPH_LOCAL_PREFIXES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCHINDUCTOR_COMPILE_THREADS",
    "TORCHINDUCTOR_WORKER_",
    "TORCHINDUCTOR_REDIS_",
)


def affects(kind: str, variable: str) -> bool:
    if kind == "cpp":
        return variable in _CPP
    if kind == "graph":
        return variable.startswith(_GRAPH_PREFIXES) and not variable.startswith(_GRAPH_LOCAL_PREFIXES)
    return variable.startswith(_TRITON_PREFIXES) and not variable.startswith(_TRITON_LOCAL_PREFIXES)


def travelling(kind: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that are sent with a job of this kind."""
    return {name: environ[name] for name in environ if affects(kind, name)}


def staying(kind: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that a worker keeps from its own machine, less Triton's cache settings and our switch."""
    return {
        name: value
        for name, value in environ.items()
        if not affects(kind, name)
        and not name.startswith(("TRITON_CACHE_", "TRITON_REMOTE_", ENABLE_VARIABLE))
    }
