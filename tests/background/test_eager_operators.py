"""Each higher-order operator does what the user's eager program does, or has its graph compiled at once."""

import importlib
import pkgutil

import pytest
import torch
from torch import _higher_order_ops as operators
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.out_dtype import out_dtype
from torch._higher_order_ops.strict_mode import strict_mode
from torch._higher_order_ops.wrap import wrap, wrap_with_autocast, wrap_with_set_grad_enabled
from torch.testing import assert_close

import raycompile
from raycompile.background import eager_operators
from tests.support.eager import Eagerly, assert_like_eager, is_refused, training_step


def cond(x, weight):
    return torch.cond(x.sum() > 0, lambda x: x @ weight, lambda x: x.cos(), (x.abs(),))


def switch(x, weight):
    index = (x.abs().sum() > 0).long()
    return operators.switch(index, [lambda x: x.cos(), lambda x: x @ weight], (x,))


def while_loop(x, weight):
    return torch.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, x @ weight), (torch.tensor(0), x))


def while_loop_stack_output(x, weight):
    loop = torch.ops.higher_order.while_loop_stack_output
    return loop(lambda n, x: n < 2, lambda n, x: (n + 1, x * 2), (torch.tensor(0), x.detach()), ())


def map_impl(x, weight):
    return operators.map(lambda row, weight: row @ weight, x, weight)


def scan(x, weight):
    return operators.scan(lambda total, row: (total + row @ weight, total * row), torch.ones(3), x)


def associative_scan(x, weight):
    return associative_scan_op(lambda a, b: [a + b], [x.detach()], ())


@torch.compiler.nested_compile_region
def region(x, weight):
    return torch.nn.functional.dropout(x @ weight)


@torch._dynamo.nonstrict_trace
def not_traced(x, weight):
    return (x @ weight).sin()


def with_hook(x, weight):
    (y := x.sin()).register_hook(lambda gradient: gradient * 3)
    return y @ weight


PROGRAMS = {
    **{it.__name__: it for it in (cond, switch, while_loop, while_loop_stack_output, map_impl, scan)},
    "associative_scan": associative_scan,
    "invoke_subgraph": lambda x, weight: region(region(x, weight), weight),
    "flat_apply": lambda x, weight: not_traced(x, weight),
    "register_hook": with_hook,
    "wrap": lambda x, weight: wrap(lambda x: x @ weight, x),
    "wrap_with_autocast": lambda x, weight: wrap_with_autocast("cpu", None, True, None, multiply, x, weight),
    "wrap_with_set_grad_enabled": lambda x, weight: wrap_with_set_grad_enabled(False, multiply, x, weight),
    "hints_wrapper": lambda x, _: operators.hints_wrapper(
        multiply, (x.detach(), x.detach() + 1), {}, hints={}
    ),
    "strict_mode": lambda x, _: strict_mode(multiply, (x.detach(), x.detach() + 1)),
    "out_dtype": lambda x, _: out_dtype(torch.ops.aten.mul.Tensor, torch.int32, x.char(), x.char()),
    "print": lambda x, _: (operators.print("{x}", x=x.detach()), x.sin())[1],
}


def multiply(x, weight):
    return x @ weight


@pytest.mark.parametrize("name", sorted(eager_operators.UNCHANGED | {"invoke_subgraph"}))
def test_an_operator_does_what_it_does_in_eager(name):
    if name == "switch" and not hasattr(operators, name):
        pytest.skip("this torch lacks it")
    inputs = [torch.randn(3, 3, requires_grad=True) for _ in range(2)]
    expected = training_step(PROGRAMS[name], inputs)
    assert_close(training_step(ours := Eagerly(PROGRAMS[name]), inputs), expected)
    # Dynamo wraps `flat_apply`, and some versions make an autograd function of a hook.
    assert ours.steps & {name, f"{name}_capture", "autograd_function_apply"}


def test_every_operator_of_this_torch_is_on_one_list():
    for module in pkgutil.walk_packages(operators.__path__, f"{operators.__name__}."):
        importlib.import_module(module.name)
    known = torch._ops._higher_order_ops
    names = {name for name, it in known.items() if type(it).__module__.startswith("torch.")}
    names |= torch._dynamo.variables.higher_order_ops._hop_name_to_variable_class.keys()
    listed = [*eager_operators.UNCHANGED, *eager_operators.REPLACED, *eager_operators.FOREGROUND]
    assert names - set(listed) == set()
    assert len(listed) == len(set(listed))


def test_an_operator_that_is_on_no_list_is_refused_in_a_subgraph_too():
    class Novel(operators.BaseHOP):
        def __call__(self, subgraph, *operands):
            return super().__call__(subgraph, *operands)

    novel = Novel("novel_operator")
    assert is_refused(lambda x: wrap(lambda x: novel(lambda it: (it.sin(),), x), x), torch.randn(3))
    assert not is_refused(lambda x: wrap(lambda x: x.sin(), x), torch.randn(3))


def test_functorch_transforms_nest():
    def model(x, weight):
        rows = torch.vmap(torch.func.grad(lambda row: (row @ weight).sin().sum()))(x)
        return torch.func.jvp(torch.cos, (rows,), (x,))

    inputs = [torch.randn(3, 3, requires_grad=True) for _ in range(2)]
    assert_like_eager(model, *inputs, through="_jvp_increment_nesting")


def test_saved_tensor_hooks_that_dynamo_inlines_are_applied_once():
    pack, unpack = map(torch.fx.symbolic_trace, (lambda x: x * 2, lambda x: x + 1))
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        assert_like_eager(lambda x: (x + 1).sin(), torch.randn(3, requires_grad=True), through="sin")


def test_a_function_mode_that_the_function_enters_is_applied_once():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result * 2 if function is torch.sin else result

    def model(x):
        with mode:
            return torch.sin(x)

    mode = Doubling()
    assert_like_eager(model, torch.randn(3, requires_grad=True), through="mul")


def test_a_subclass_whose_torch_function_dynamo_has_traced_is_refused():
    class Subclass(torch.Tensor):
        pass

    assert is_refused(lambda x: x.sin(), torch.randn(3).as_subclass(Subclass))
    assert not is_refused(lambda x: x.sin(), torch.nn.Parameter(torch.randn(3)))


def test_hooks_that_need_compiled_autograd_are_refused():
    with torch._dynamo.config.patch(compiled_autograd=True):
        assert is_refused(with_hook, *(torch.randn(3, 3, requires_grad=True) for _ in range(2)))


@pytest.mark.slow
@pytest.mark.usefixtures("on_cluster", "held")
def test_a_refused_graph_is_compiled_at_once_and_counted(monkeypatch):
    monkeypatch.setattr(eager_operators, "REPLACED", frozenset())
    x = torch.randn(8)
    compiled = torch.compile(
        lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False), backend="raycompile"
    )
    assert_close(compiled(x), x.sin())
    stats = raycompile.stats()
    assert (stats.eager_calls, stats.fallback_reasons) == (0, {"background_cannot_run_eagerly": 1})
