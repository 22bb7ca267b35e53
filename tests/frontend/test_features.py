"""A torch in which one of the functions that we wrap has changed."""

import collections
import importlib
import inspect
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import raycompile
from raycompile.cli import checks
from raycompile.frontend import backend, features
from raycompile.settings import resolve
from raycompile.torch_api.hook import Hook, UnsupportedError
from tests.support import fake_gpu, kernels

BY_NAME = {it.name: it for it in (*features.FEATURES, *backend.EARLY_HOOKS) if it.name != "background"}
"""That one wraps nothing."""
QUICK = {"core", "cpp_kernels", "triton_kernels", "graph_store", "pieces", "frame_warmup"}
SENDING = ["graph_actors", "graph_warmup", "background"]
STAGES = ["graph_stages", *SENDING, "pieces"]
DEPENDENTS = {
    "cpp_kernels": ["cutlass_rocm", "aot_inductor", *SENDING],
    "triton_kernels": ["tuning", "early_gemms"],
    "timing_checks": ["tuning", "early_gemms", "graph_store", *STAGES],
    "tuning": ["early_gemms"],
    "graph_store": STAGES,
    "graph_stages": STAGES[1:],
    "graph_actors": SENDING[1:],
}


@pytest.fixture
def take_away(monkeypatch):
    """Returns a function that hides one target of a feature from our hooks. torch itself still has it."""
    locate, early = Hook.locate, []

    def take_away(name):
        feature = BY_NAME[name]
        hook = backend.EARLY_HOOKS.get(feature) or feature.hooks()[0]
        features.uninstall()
        monkeypatch.setattr(Hook, "locate", lambda it: None if it is hook else locate(it))
        if feature in backend.EARLY_HOOKS:
            monkeypatch.setattr(features, "_missing_early", {})
            early.append(hook)
            hook.remove()
            features.install_early(feature, hook)
        return hook.target

    yield take_away
    features.uninstall()
    monkeypatch.setattr(Hook, "locate", locate)
    for hook in early:
        hook.install()


@pytest.mark.parametrize(
    "name", [it if it in QUICK else pytest.param(it, marks=pytest.mark.slow) for it in BY_NAME]
)
def test_a_missing_target_costs_only_its_feature(
    on_cluster, take_away, warnings_given, request, monkeypatch, name
):
    monkeypatch.setattr("raycompile.client.fallback.QUEUED_S", 120)  # The workers may be slow to start.
    raycompile.configure(fallback=BY_NAME[name].builds_kernels)
    target, x = take_away(name), torch.randn(100)
    options = {"cpp_cache_precompile_headers": name not in ("core", "cpp_kernels"), "max_autotune": True}
    compiled = torch.compile(kernels.pointwise, backend="raycompile", options=options)
    assert_close(compiled(x), kernels.pointwise(x))

    stats = raycompile.stats()
    reasons = [f"unsupported_torch:{it}" for it in (name, *DEPENDENTS.get(name, ()))]
    assert stats.fallback_reasons == dict.fromkeys(["unsupported_torch"] if name == "core" else reasons, 1)
    assert f"{target} is missing" in warnings_given()[0]
    assert stats.compiled_remote == (name not in ("core", "cpp_kernels"))

    if name not in ("core", "triton_kernels"):  # Stock's own pool needs a real GPU.
        request.getfixturevalue("fake_h100")
        fake_gpu.compile_only(kernels.pointwise, (4096,))
        assert raycompile.stats().compiled_remote > stats.compiled_remote
        assert raycompile.stats().compiled_local == 0


@pytest.mark.parametrize("name", ["tuning", "template_reuse", "early_gemms"])
@pytest.mark.slow
def test_candidates_are_still_built_on_the_cluster(fake_h100, on_cluster, take_away, built_here, name):
    take_away(name)
    timed_here = fake_gpu.tune_only({})
    assert len(timed_here) == (3 if name == "tuning" else 0)
    assert raycompile.stats().compiled_remote
    assert built_here == []


def test_without_fallback_building_here_is_an_error(on_cluster, take_away):
    target = take_away("cpp_kernels")
    with pytest.raises(Exception, match=f"{target} is missing") as raised:
        torch.compile(kernels.pointwise, backend="raycompile")(torch.randn(8))
    assert isinstance(raised.value.inner_exception, raycompile.ClusterUnavailableError)


def test_doctor_names_a_missing_feature(empty_caches, take_away):
    target = take_away("memory_report")
    (finding,) = (it for it in checks.check_this_machine(resolve(), {}) if not it.is_ok)
    assert finding.subject == "this machine, feature memory_report"
    assert f"{target} is missing" in finding.detail


def test_a_module_that_cannot_be_imported_costs_only_its_feature(take_away):
    def import_module(name, import_module=importlib.import_module):
        if name.endswith("template_reuse"):
            raise ImportError("cannot import name 'OrderedSet'")
        return import_module(name)

    features.uninstall()
    with mock.patch("importlib.import_module", import_module):
        assert [feature.name for feature in features.install().missing] == ["template_reuse"]


@pytest.mark.parametrize(
    ("hook", "words"),
    [
        (Hook("inspect:renamed", (), print), "is missing"),
        (Hook("no_such_module:function", (), print), "is missing"),
        (Hook("inspect:getsource", ("renamed",), print), "has changed"),
        (Hook("inspect:CO_VARARGS", (), print), "has changed"),
    ],
)
def test_what_makes_a_target_unfit(hook, words):
    with pytest.raises(UnsupportedError, match=words):
        hook.install()


def test_this_torch_has_every_feature():
    assert features.install().missing == {}


def test_hooks_on_one_function_are_in_the_stated_order():
    by_target = collections.defaultdict(list)
    for hook in features.install().hooks:
        by_target[hook.target].append(hook)
    shared = {target: hooks for target, hooks in by_target.items() if len(hooks) > 1}
    assert shared.keys() == features.WRAPPING_ORDER.keys()
    for target, hooks in shared.items():
        function = getattr(*hooks[0].locate())
        for module in features.WRAPPING_ORDER[target]:
            hook = inspect.getclosurevars(getattr(function, "__func__", function)).nonlocals["self"]
            assert hook.wrapper.__module__.endswith(module)
            function = function.__wrapped__
