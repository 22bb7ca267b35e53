"""The checks of ``raycompile doctor``."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING
from unittest import mock

from raycompile import settings as all_settings
from raycompile.cli.connection import CommandConnection
from raycompile.cli.fixes import fix_for
from raycompile.client import failures
from raycompile.errors import ClusterUnavailableError, SettingError
from raycompile.jobs.job import Verdict
from raycompile.jobs.questions import CheckNodes, DescribeCluster, NodeCheck, StoreInfo
from raycompile.settings import Settings

if TYPE_CHECKING:
    from raycompile.frontend.samples import Sample

_BUILD_S = 180.0
_TORCH_FIX = "Install a torch from 2.11 to 2.16, on Linux."


@dataclass(frozen=True)
class Finding:
    """The result of one check, with advice if it failed."""

    subject: str
    is_ok: bool
    detail: str
    fix: str = ""


def examine(address: str | None) -> Iterator[Finding]:
    try:
        settings = all_settings.resolve({"address": address})
    except SettingError as error:
        yield Finding("settings", False, str(error), "Correct that value, or unset it.")
        return
    for name, hint in all_settings.misspelt_variables():
        yield Finding("settings", False, f"{name} is not a setting. {hint}", "Rename it, or unset it.")

    with contextlib.closing(CommandConnection(settings.cluster, may_start=True)) as cluster:
        try:
            found = cluster.ask(DescribeCluster())
            nodes = len(found["nodes"])
            what = (
                "no cluster was found, so a private instance is used"
                if found["is_private"]
                else found["address"]
            )
            yield Finding("cluster", True, f"{what}: Ray {found['ray']}, {nodes} node{'s' * (nodes != 1)}")
            yield _store(cluster, settings)
            yield from _builds(cluster, settings)
        except ClusterUnavailableError as error:
            yield Finding("cluster", False, str(error), fix_for(str(error)))


def _store(cluster: CommandConnection, settings: Settings) -> Finding:
    if (spec := settings.store_spec()) is None:
        return Finding("store", True, "store_mode is off")
    info = cluster.ask(StoreInfo(spec, with_a_write=spec.may_write))
    if "error" in info:
        return Finding("store", False, info["error"], "Fix that, name another `store`, or set `store_mode`.")
    return Finding("store", True, f"{info['location']}, {settings.store_mode}, cap {info['cap']}")


def _builds(cluster: CommandConnection, settings: Settings) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory(prefix="raycompile-doctor-") as folder:
        caches = {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": os.path.join(folder, "triton")}
        with mock.patch.dict(os.environ, caches):
            samples: dict[str, Sample] = {}
            yield from check_this_machine(settings, samples)
            jobs = tuple(sample.job for sample in samples.values())
            tries = cluster.ask(CheckNodes(jobs, _BUILD_S), _BUILD_S) if jobs else None
            if tries == []:
                fix = "Add a node with CPUs. An autoscaling cluster adds one when a compile asks."
                yield Finding("nodes", False, "no node has a CPU for builds, so none was checked", fix)
            for tried in tries or ():
                yield _node(tried, samples[tried.key])


def check_this_machine(settings: Settings, samples: "dict[str, Sample]") -> Iterator[Finding]:
    """Check torch and the compilers here, and add a sample kernel of each language to ``samples``."""
    try:
        from raycompile.frontend import features
        from raycompile.frontend import samples as makers

        installation = features.install()
    except ImportError as error:
        yield Finding("this machine", False, str(error), _TORCH_FIX)
        return
    for feature, cause in installation.missing.items():
        subject = "this machine" + (f", feature {feature.name}" if installation.has_core else "")
        yield Finding(subject, False, f"{feature.without_it}, because {cause}", _TORCH_FIX)
    if not installation.has_core:
        return
    for language, make, fix in (
        ("C++", makers.cpp, "Install g++ and Python's headers (python3-dev), or set CXX."),
        ("Triton", makers.triton, "Install the Triton that your torch asks for."),
    ):
        try:
            sample = make(settings)
        except Exception as error:  # torch and Triton have no common error for what is missing.
            yield Finding(f"this machine, {language}", False, f"{type(error).__name__}: {error}", fix)
        else:
            samples[sample.job.key] = sample
            facts = "; ".join(f"{name} {value}" for name, value in sample.job.toolchain.facts)
            yield Finding(f"this machine, {language}", True, facts)


def _node(tried: NodeCheck, sample: "Sample") -> Finding:
    outcome = tried.outcome
    subject = f"node {outcome.host} ({tried.node}), {sample.language}"
    if outcome.verdict is not Verdict.BUILT:
        return Finding(subject, False, failures.summary(outcome), fix_for(outcome.detail))
    try:
        return Finding(
            subject, True, f"built a kernel in {outcome.seconds:.1f} s, and {sample.check(tried.files)}"
        )
    except Exception as error:  # A wrong binary can fail in any way.
        return Finding(
            subject, False, f"its kernel is of no use here: {error}", "Give it this machine's system image."
        )
