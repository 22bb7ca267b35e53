"""Builds one Triton kernel in one config, with no GPU and no driver: the target comes with the job."""

import ast
import importlib
import linecache
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

from raycompile.jobs.job import HandwrittenBuild, Job, RejectedError, TritonBuild
from raycompile.jobs.triton_hash import triton_hash
from raycompile.system import digests
from raycompile.workers import torch_stubs, triton_program
from raycompile.workers.handler import BuildHandler, Setup


class TritonHandler(BuildHandler):
    """Does a worker's Triton jobs."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        from triton.runtime import cache

        # Triton's key reads all of libtriton, which would be half of each builder's start.
        key = digests.once_a_machine(self.lasting_temp, setup.places.triton, (".py", ".so"), cache.triton_key)
        cache.triton_key = lambda: key
        if not setup.with_torch:
            torch_stubs.install(setup.places.torch)
        helpers = importlib.import_module("torch._inductor.runtime.triton_helpers")
        vars(helpers).update(set_driver_to_gpu=lambda: None)

    def build(self, job: Job, folder: Path) -> dict[str, bytes]:
        os.environ["TRITON_CACHE_DIR"] = str(folder)
        if isinstance(job.build, HandwrittenBuild):
            kind, arguments, target, options = triton_program.rebuild(job.build.program)
            libraries = {name: self.setup.places.expand(it) for name, it in options["extern_libs"]}
            return _compile(kind(*arguments), target, options | {"extern_libs": libraries}, job.build.hash)
        assert isinstance(job.build, TritonBuild)
        return _compile_inductors(job.build)


def _compile(source: object, target: object, options: dict[str, object], expected: str) -> dict[str, bytes]:
    import triton

    if (found := triton_hash(source, target, options)) != expected:
        raise RuntimeError(f"Triton's hash is {found} on the worker and {expected} on the asker")
    try:
        kernel = triton.compile(source, target=target, options=options)
    except (OSError, MemoryError, ImportError):
        raise
    except Exception as error:
        raise RejectedError(traceback.format_exc(), type(error).__name__) from error
    return {name: Path(path).read_bytes() for name, path in kernel.metadata_group.items()}


def _compile_inductors(spec: TritonBuild) -> dict[str, bytes]:
    import cloudpickle
    from triton.compiler import ASTSource

    # Triton reads a kernel's source through linecache, so the asker's file need not exist here.
    # Like linecache, end the last line: a template's file does not, and the hash covers it.
    lines = [f"{line}\n" for line in spec.source.removesuffix("\n").split("\n")]
    linecache.cache[spec.path] = (len(spec.source), None, lines, spec.path)
    sys.modules[spec.module] = module = ModuleType(spec.module)
    try:
        exec(compile(_without_heuristics(spec), spec.path, "exec", dont_inherit=True), vars(module))
        signature, constants, attributes, target, options = cloudpickle.loads(spec.arguments)
        source = ASTSource(getattr(module, spec.function), signature, constants, attributes)
        return _compile(source, target, options, spec.hash)
    finally:
        del sys.modules[spec.module]
        linecache.cache.pop(spec.path, None)


def _without_heuristics(spec: TritonBuild) -> ast.Module:
    """The file, less Inductor's decorator. The asker has chosen the config, and choosing needs torch."""
    tree = ast.parse(spec.source, spec.path)
    for node in tree.body:
        for index, decorator in enumerate(node.decorator_list if isinstance(node, ast.FunctionDef) else ()):
            if isinstance(decorator, ast.Call) and ast.unparse(decorator.func).startswith(
                "triton_heuristics."
            ):
                # Replaced rather than removed, because the first decorator's line is part of the hash.
                nothing = ast.parse("lambda kernel: kernel", mode="eval").body
                for part in ast.walk(nothing):
                    ast.copy_location(part, decorator)
                node.decorator_list[index] = nothing  # type: ignore[attr-defined]
    return tree
