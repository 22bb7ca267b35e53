"""A plain sentence for each reason that is counted."""

from raycompile.report.counters import FALLBACK, MISS, WHOLE

_MISSES = {
    "never_seen": "The store has no graph with these operators.",
    "namespace": "The store has it under another namespace.",
    "torch_build": "The store has it for another build of torch.",
    "raycompile_release": "The store has it from another release of raycompile.",
    "gpu": "The store has it for another model or index of GPU.",
    "toolchain": "The store has it for another CPU, C++ compiler, Triton or cuDNN.",
    "config": "The store has it with another value of the option {}.",
    "shape": "The store has it for other shapes or strides.",
    "dtype": "The store has it for inputs of other types.",
    "requires_grad": "The store has it with gradients for other inputs, or in another grad mode.",
    "constant": "The store has it with another argument to an operator.",
    "process_state": "The store has it for another autocast mode, precision flag or thread count.",
    "registered_code": "The store has it from a compiler with other added code.",
    "operators_or_rank": "The store has it for another rank, process group or definition of an operator.",
    "evicted": "It was stored, and has been deleted since.",
    "undescribed": "The store has only part of it, or one that differs in a way that is not recorded.",
    "store_not_ready": "It is too small to wait for the store, which was still being opened.",
    "store_unavailable": "The store could not be read.",
}

_WHOLE = {
    "pieces_is_off": "`pieces` is off",
    "small_graph": "it is small",
    "step_would_slow": "any cut would slow its steps",
    "no_safe_cut": "something spans every place to cut",
    "aliased_inputs_are_mutated": "it writes to inputs that share memory",
    "input_is_rewritten": "it writes to an input in a way that autograd must follow",
    "backward_writes": "its backward pass writes to an input",
    "random_order": "pieces could not draw its random numbers in stock's order",
    "sizes_depend_on_data": "some of its sizes depend on data",
    "unknown_side_effect": "it has streams, hooks or another side effect",
    "unusual_input": "an input is no tensor, size or device mesh",
    "option_needs_whole_graph": "one of Inductor's options needs the whole graph",
    "split_for_ddp": "Dynamo has split it for DDP",
    "not_from_dynamo": "it does not come from Dynamo",
    "not_understood": "it has something that the cutter does not know",
    "piece_failed": "a piece did not compile",
}

_NOT_SENT = {
    "graph_needs_timings": "an option times kernels in a way that an actor cannot ask for",
    "graph_option_is_local": "an option such as freezing needs this process",
    "graph_caches_are_off": "one of torch's graph caches is off",
    "graph_has_added_code": "the compiler has been given a pass or a patch that actors lack",
    "graph_cannot_be_sent": "it has something that cannot travel",
    "graph_needs_gpu": "compiling it needs the real GPU",
    "graph_actor_differs": "the actor's compiler is not set up as this one",
    "graph_failed_on_actor": "its compile raised an error there",
    "graph_did_not_load": "the actor's code did not fit",
    "backward_ahead_is_off": "`backward_ahead` is off",
}

_IN_THE_FOREGROUND = {
    "background_cannot_run_eagerly": "it cannot run eagerly with the same meaning",
    "background_ranks_could_differ": "ranks that have and have not swapped could run different collectives",
    "background_may_be_recomputed": "a repeat of its call could not be recognised",
    "background_is_full": "too many graphs are pending",
}

_OF_GRAPHS = {
    **{name: f"No actor compiled it, because {why}." for name, why in _NOT_SENT.items()},
    **{
        name: f"It was compiled in the foreground, because {why}." for name, why in _IN_THE_FOREGROUND.items()
    },
    "background_failed": "Its compile in the background failed, so it runs eagerly.",
    "graph_traces_user_code": "It is traced in every run, because tracing runs code from outside torch.",
    "graph_key_unknown": "It is not stored, because no key can cover code that was added to the compiler.",
    "graph_has_untrusted_timing": "It is not stored, because the GPU had other work as it was tuned.",
    "graph_runs_collectives": "The store is not used, because an option runs collectives while compiling.",
    "no_spare_core": "Some work was done here, because this host has no core to spare for actors.",
    "no_worker_yet": "Some work was done here, because no actor was ready.",
    "cluster_busy": "Some work was done here, because the actors had other jobs.",
    "no_cluster": "Some work was done here, because the cluster could not be used.",
    "no_matching_node": "Some work was done here, because no node has this machine's toolchain.",
    "job_too_large": "Some work was done here, because it is too large to send.",
    "worker_crashed": "Some work was done here, because it crashed on the cluster.",
    "worker_timed_out": "Some work was done here, because it ran out of time on the cluster.",
    "compile_threads_is_1": "All work was done here, because Inductor is set to one compile thread.",
    "unsupported_torch": "This version of torch does not allow {}.",
}

_OTHERS = {
    "piece_failed": "A piece did not compile, so its graph was compiled whole.",
    "worker_lost": "A kernel was built here, because its actors kept dying.",
    "worker_failed": "A kernel was built here, because an actor could not build it.",
    "needs_this_process": "A kernel was built in this process, because no other could load it.",
    "cannot_be_sent": "A kernel was built or timed here, because it names something that cannot travel.",
    "single_config": "A hand-written kernel with one config was built here, which is no slower.",
    "result_not_found": "A kernel was built again, because Triton did not find the actor's files.",
    "did_not_load": "A library was built again, because the actor's did not load.",
    "other_device": "A kernel was left to stock, because it is for neither CUDA nor ROCm.",
    "result_overdue": "A kernel was built here, because the cluster's result did not come in time.",
    "no_answer": "The cluster left a question unanswered.",
    "process_limit": "A kernel was built in this process, because no further one could be started.",
    "needs_real_inputs": "Candidates were timed here, because random inputs will not do for them.",
    "no_tuning_actor": "Candidates were timed here, because no tuning actor could be used.",
    "no_room_on_gpu": "Candidates were timed here, because the GPU has no room for a tuning actor.",
    "tuning_actor_failed": "Candidates were timed here, because the tuning actor failed.",
    "timer_may_run_collectives": "Each rank tuned a hand-written kernel, because it has a timer of its own.",
    "store_unavailable": "The store could not be read or written.",
    "aoti_weights_and_linking": "AOTInductor's weights are always linked on this machine.",
    "cuda_graph_capture": "A kernel was not tuned, because it was first launched in a CUDA graph's capture.",
    "triton_debugging": "A kernel was built in this process, because Triton's dumps or overrides are on.",
    "shut_down": "A kernel was built in this process, because raycompile was shut down.",
}

SENTENCES = {
    MISS: _OF_GRAPHS | _MISSES,
    WHOLE: {name: f"It was not cut, because {why}." for name, why in _WHOLE.items()},
    FALLBACK: _OF_GRAPHS | _OTHERS,
}


def sentence(reason: str) -> str:
    """``reason`` has its prefix. One from another release's recording may have no sentence."""
    kind, name, detail = (*reason.split(":", 2), "")[:3]
    return SENTENCES[f"{kind}:"].get(name, "").format(detail or "raycompile")


def is_about_graphs(reason: str) -> bool:
    """A reason that is counted both as a miss and as a fallback is taken once."""
    kind, name = reason.split(":")[:2]
    return f"{kind}:" == WHOLE or name in (_MISSES if f"{kind}:" == MISS else _OF_GRAPHS)
