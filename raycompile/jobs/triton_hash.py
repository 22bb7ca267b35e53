"""Triton's hash of a build, which the asker and the worker must both arrive at."""

import hashlib
from collections.abc import Mapping


def triton_hash(source: object, target: object, options: Mapping[str, object]) -> str:
    """The hash under which ``triton.compile(source, target, options)`` looks in its cache."""
    from triton.compiler import compiler

    backend = compiler.make_backend(target)
    parsed = backend.parse_options(dict(options))
    key = compiler.get_cache_key(source, backend, parsed, env_vars=compiler.get_cache_invalidating_env_vars())
    return hashlib.sha256(key.encode()).hexdigest()
