"""Hooks that have the asker time what Inductor would time itself.

A question goes out as soon as it is known, and the actor waits only when Inductor needs the answer.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch._inductor.autotune_process import TensorMeta
from torch._inductor.codegen.subgraph import SubgraphChoiceCaller
from torch._subclasses.fake_tensor import unset_fake_temporarily

from raycompile.graph.actor.cpu_constants import OnCpu
from raycompile.graph.remote import target
from raycompile.graph.remote.results import Asked, Awaited, Part
from raycompile.system import digests
from raycompile.torch_api.hook import Hook
from raycompile.torch_api.types import ChoiceCaller
from raycompile.tuning import candidates, fusions, padding
from raycompile.tuning.questions import Choice, Fusion, Option, Padding, Question, SubgraphRequest

_CHOICE_SET = "raycompile_choice_set"


@dataclass(frozen=True)
class _ChoiceSet:
    name: str
    operator: str
    choices: Sequence[ChoiceCaller]


class Timings:
    """The questions of one job."""

    def __init__(self, report: Callable[[Part], None], await_answer: Callable[[str], bytes | None]) -> None:
        self._report, self._await_answer = report, await_answer
        self._asked: set[str] = set()
        self._answers: dict[str, Any] = {}
        self._timed_alone: set[str] = set()
        self._has_given_inputs = False
        self.are_trusted = True

    def _ask(self, name: str, question: Callable[[], Question]) -> str:
        if name not in self._asked:
            self._report(Asked(name, question()))
            self._asked.add(name)
        return name

    def _answer(self, name: str, in_a_replay: Any) -> Any:
        if name not in self._answers:
            self._report(Awaited(name))
            answer = self._await_answer(name)
            self._answers[name], is_trusted = (in_a_replay, False) if answer is None else json.loads(answer)
            self.are_trusted &= is_trusted
        return self._answers[name]

    def _should_pad(self, _original: Any, matmul: str) -> bool:
        return bool(self._answer(self._ask(digests.short(matmul), lambda: Padding(matmul)), False))

    # Templates.

    def _select(
        self,
        original: Callable[..., Any],
        cache: Any,
        name: str,
        choices: Any,
        input_nodes: Any,
        layout: Any,
        input_gen_fns: Any = None,
        *args: object,
        **kwargs: object,
    ) -> Any:
        if kwargs.get("is_collective") or kwargs.get("best_config_future"):
            target.refuse(f"timings of {name}")
        self._has_given_inputs = bool(input_gen_fns)
        return original(cache, name, choices, input_nodes, layout, input_gen_fns, *args, **kwargs)

    def _make_precompile_fn(
        self, _original: Any, _cache: Any, choices: Any, name: str, inputs_key: str, *_: object, **__: object
    ) -> Callable[[], object]:
        """Lowering names the candidates of one choice here, long before the scheduler needs their timings."""
        digest = digests.short((name, inputs_key, [it.hash_key() for it in choices]))
        choice_set = _ChoiceSet(digest, name, list(choices))
        for choice in choices:
            vars(choice)[_CHOICE_SET] = choice_set
        # A subgraph is compiled only when Inductor would do so, since that settles the layout of its inputs.
        if not self._has_given_inputs and all(map(candidates.request_of, choices)):
            self._ask(digest, lambda: Choice(name, list(map(_option, choices)), {}))
        return dict

    def _make_benchmark_fn(
        self,
        _original: Any,
        _cls: Any,
        choices: Any,
        input_nodes: Any,
        _layout: Any,
        makers: Any,
        **_: object,
    ) -> Callable[[Sequence[ChoiceCaller]], dict[ChoiceCaller, float]]:
        if (choice_set := vars(choices[0]).get(_CHOICE_SET)) is None:
            target.refuse("these timings")

        def question() -> Choice:
            with unset_fake_temporarily(), OnCpu():
                given = {
                    it.get_name(): makers[n](it) for n, it in enumerate(input_nodes) if n in (makers or ())
                }
            return Choice(choice_set.operator, list(map(_option, choice_set.choices)), given)

        timings = self._answer(self._ask(choice_set.name, question), [1.0] * len(choice_set.choices))
        by_choice = dict(zip(choice_set.choices, timings, strict=True))
        return lambda wanted: {choice: by_choice[choice] for choice in wanted}

    # Fusions.

    def _ask_about_fusion(self, module: Any, spills_allowed: int = fusions.SPILLS_ALLOWED) -> str:
        name = digests.short((module.key, spills_allowed))
        return self._ask(name, lambda: Fusion(_source(module.__file__), spills_allowed))

    def _possible_fusions(
        self, original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any
    ) -> Any:
        pairs = original(scheduler, *args, **kwargs)
        for module in fusions.timed_alone(scheduler, pairs, self._timed_alone):
            self._ask_about_fusion(module)
        return pairs

    def _compile_kernel(self, original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        future, module = original(*args, **kwargs)
        self._ask_about_fusion(module)
        return future, module

    def _time_module(
        self, _original: Any, _backend: Any, mod: Any, spills: int = fusions.SPILLS_ALLOWED, **_: object
    ) -> tuple[float, str]:
        return self._answer(self._ask_about_fusion(mod, spills), 1.0), mod.__file__

    def hooks(self) -> list[Hook]:
        by_target: dict[str, Callable[..., object]] = {
            "fx_passes.pad_mm:get_cached_should_pad": self._should_pad,
            "fx_passes.pad_mm:should_pad_bench_key": lambda _, *args: padding.describe(*args),
            "select_algorithm:AlgorithmSelectorCache.__call__": self._select,
            "select_algorithm:AlgorithmSelectorCache.make_precompile_fn": self._make_precompile_fn,
            "select_algorithm:AlgorithmSelectorCache.make_benchmark_fn": self._make_benchmark_fn,
            "autotune_process:get_tuning_process_pool": lambda _: None,
            "scheduler:Scheduler.get_possible_fusions": self._possible_fusions,
            "scheduler:Scheduler.compile_kernel": self._compile_kernel,
            "codegen.triton:TritonScheduling.benchmark_codegened_module": self._time_module,
            "runtime.benchmarking:Benchmarker.benchmark": lambda *_, **__: target.refuse("this timing"),
        }
        return [Hook(f"torch._inductor.{name}", (), wrapper) for name, wrapper in by_target.items()]


def _source(path: str) -> str:
    return Path(path).read_text(encoding="utf-8")


def _option(choice: ChoiceCaller) -> Option:
    if getattr(choice, "_benchmark_with_cudagraphs", False) or choice.layout.device.type != "cuda":
        target.refuse(f"timings of {choice.name}")
    if isinstance(choice, SubgraphChoiceCaller):
        inputs, output = map(TensorMeta.from_irnodes, (choice.input_nodes, choice.layout))
        module = choice._compile_for_benchmarking()
        request = SubgraphRequest(inputs, output, choice.sym_input_values, module.kernel_sources)
        return Option(choice.hash_key(), request, _source(module.__file__))
    name, request = candidates.request_of(choice) or target.refuse(f"timings of {choice.name}")
    return Option(name, request, _source(request.module_path) if hasattr(request, "module_path") else "")
