"""A patch that only respells an operator reaches graph actors as text. Any other keeps the graph here."""

import pytest
import torch
from torch._inductor.codegen.cpp import CppOverrides, CppVecOverrides
from torch.testing import assert_close

import raycompile
from raycompile.graph import op_templates
from raycompile.graph.caching import registered


def patch_with(monkeypatch, source, overrides=CppOverrides):
    function = eval(source, {"__name__": "library", "NAME": "cos"})
    monkeypatch.setattr(overrides, "sin", staticmethod(function))
    return function


@pytest.mark.parametrize("source", ["lambda a, b: f'f({b}, {a}, {b})'", "lambda a, b: f'[]{{ {a}; }}{b}%s'"])
def test_a_template_gives_what_its_function_gives(monkeypatch, source):
    function = patch_with(monkeypatch, source)
    ((overrides, name, template),) = op_templates.capture()
    assert (overrides, name) == (CppOverrides, "sin")
    assert template("{x}", 2) == template(b=2, a="{x}") == function("{x}", 2)
    assert registered.find() == []


@pytest.mark.parametrize(
    "source",
    [
        "lambda a: a",
        "lambda a: f'{NAME}({a})'",
        "lambda a: f'f({a!r})'",
        "lambda a: f'f({a:>9})'",
        "lambda a: f'f({a.dtype})'",
        "lambda a, b=1: f'f({a}, {b})'",
        "lambda *a: f'f({a})'",
        "lambda a: f'f({a})' if a else f'g({a})'",
    ],
)
def test_any_other_function_is_added_code(monkeypatch, source):
    patch_with(monkeypatch, source)
    assert op_templates.capture() == ()
    assert [it.place for it in registered.find()] == ["torch._inductor.codegen.cpp.CppOverrides sin"]


@pytest.mark.usefixtures("on_cluster", "every_graph_is_sent")
def test_an_actor_follows_a_template_and_the_key_covers_it(monkeypatch):
    x = torch.randn(64)
    for done, name in enumerate(("cos", "tanh"), 1):
        patch_with(monkeypatch, f"lambda a: f'std::{name}({{a}})'")
        patch_with(monkeypatch, f"lambda a: f'{{a}}.{name}()'", CppVecOverrides)
        torch.compiler.reset()
        assert_close(torch.compile(lambda x: x.sin() + 1, backend="raycompile")(x), getattr(x, name)() + 1)
        assert (raycompile.stats().graphs_remote, raycompile.stats().fallback_reasons) == (done, {})
