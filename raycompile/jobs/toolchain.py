"""What a machine must have to build a job as its asker would, and how each machine finds its own copy."""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from raycompile.jobs import facts
from raycompile.jobs.places import Places

ToolchainKind = Literal["triton", "cpp", "tuning", "graph"]
"""Each has a handler in ``workers/handler.py``. They are strings because keys and saved jobs hold them."""

BUILD_FIXES: tuple[str, ...] = ()
"""A release that changes what a worker makes of a kernel's source adds a word here, so older entries miss.

Graphs need none, since their keys cover all of raycompile's source.
"""


class MismatchError(Exception):
    """This machine lacks the toolchain that a job asks for."""


@dataclass(frozen=True)
class Toolchain:
    """A fingerprint of the compilers, libraries and environment that a job must be built with."""

    kind: ToolchainKind

    facts: tuple[tuple[str, str], ...]
    """The answers that the asker's machine gave to ``facts.probe``. A worker must give the same."""

    env: tuple[tuple[str, str], ...]
    """The asker's environment variables that affect a build."""

    asker: Places
    """The toolchain's paths on the machine that asked. A worker without its own copy looks there too."""

    memory: int = 0
    """The bytes that a worker reserves from Ray for such builds."""

    @staticmethod
    def describe(
        kind: ToolchainKind, names: Iterable[str], env: Mapping[str, str], places: Places
    ) -> "Toolchain":
        """This machine's toolchain, with the facts in ``names`` and the machine's architecture."""
        answers = tuple((name, facts.probe(name, places)) for name in (facts.ARCHITECTURE, *names))
        return Toolchain(kind, answers, tuple(sorted(env.items())), places)

    def key(self, *content: object) -> str:
        """The key of a job: the same on every machine whose toolchain matches."""
        parts = (self.kind, self.facts, self.env, content, *BUILD_FIXES)
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def locate(self) -> Places:
        """This machine's copy of the toolchain."""
        with contextlib.suppress(MismatchError):
            return self._locate()
        facts.forget()  # Files may have changed since this process first looked at them.
        return self._locate()

    def _locate(self) -> Places:
        own = Places.here(os.path.basename(self.asker.compiler))
        packages = [own, replace(own, torch=self.asker.torch, triton=self.asker.triton)]
        for compiler, places in itertools.product([self.asker.compiler, own.compiler], packages):
            if next(self._differences(candidate := replace(places, compiler=compiler)), None) is None:
                return candidate
        if os.access(self.asker.compiler, os.X_OK):
            own = replace(own, compiler=self.asker.compiler)
        raise MismatchError("; ".join(self._differences(own)))

    def _differences(self, places: Places) -> Iterator[str]:
        for name, wanted in self.facts:
            if (found := facts.probe(name, places)) != wanted:
                yield f"it has {name} {found}, and the job needs {wanted}"
                if name == facts.ARCHITECTURE:
                    return  # This machine cannot run the programs that the other facts ask.
