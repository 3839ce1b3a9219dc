"""Watches a job on the simulated device: which forms it takes and when, and where the host waits."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import simulated
import torch
from support import ONE

from archspan.ops import forms


def compilations():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def small_dense_blocks():
    """So that a tiny pack reaches cuDNN."""
    return mock.patch.multiple("archspan.ops.attention.plan", DENSE_QUERIES=16, DENSE_KEYS=8)


@dataclass
class Report:
    """Of one rank."""

    choices: list[forms.Choice] = field(default_factory=list)
    late_choices: list[forms.Choice] = field(default_factory=list)  # those made after start-up
    late_compilations: int = 0
    passes: Counter = field(default_factory=Counter)  # through a layer: forward, backward
    operators: set[str] = field(default_factory=set)  # that ran in a layer

    @property
    def failures(self):
        return [line for choice in self.choices for line in choice.failures]

    def ran(self, word):
        return any(word in name for name in self.operators)


class _LayerWatch:
    """A dense layer may not sync. One with experts may, once in a pass."""

    def __init__(self, layer, report):
        self.report, self.has_experts = report, hasattr(layer.mlp, "experts")
        self.forward, self.backward = ExitStack(), ExitStack()
        layer.register_forward_pre_hook(self._before, with_kwargs=True)
        layer.register_forward_hook(self._after, always_call=True)

    @contextmanager
    def _pass(self, direction):
        with ExitStack() as stack:
            ledger = stack.enter_context(simulated.record())
            if not self.has_experts:
                stack.enter_context(simulated.forbid_syncs())
            yield
        assert len(ledger.syncs) <= 1, ledger.syncs
        self.report.passes[direction] += 1
        self.report.operators.update(entry.name for entry in ledger.entries)

    def _before(self, layer, args, kwargs):
        hidden = args[0] if args else kwargs["hidden_states"]
        self.has_backward = hidden.requires_grad and torch.is_grad_enabled()
        if self.has_backward:
            hidden.register_hook(lambda grad: self.backward.close())
        self.forward.enter_context(self._pass("forward"))

    def _after(self, layer, args, output):
        self.forward.close()
        if self.has_backward and output is not None:
            hidden = output[0] if isinstance(output, tuple) else output
            hidden.register_hook(lambda grad: self.backward.enter_context(self._pass("backward")))


class _RankWatch:
    def __init__(self):
        from archspan.workers.worker import Worker

        self.report, self.patches, self.watches = Report(), ExitStack(), []
        self.after_start_up = (0, 0)
        real_warm_up = Worker.warm_up

        def warm_up(worker):
            real_warm_up(worker)
            self.after_start_up = len(forms.choices), compilations()
            for engine in worker.engines.values():
                for module in torch.nn.ModuleList(engine.chunks).modules():
                    if type(module).__name__.endswith(("TransformerLayer", "DecoderLayer")):
                        self.watches.append(_LayerWatch(module, self.report))

        forms.forget()
        self.patches.enter_context(small_dense_blocks())
        self.patches.enter_context(mock.patch.object(Worker, "warm_up", warm_up))

    def close(self):
        self.patches.close()
        for watch in self.watches:
            watch.backward.close()
        chosen, compiled = self.after_start_up
        self.report.choices, self.report.late_choices = list(forms.choices), forms.choices[chosen:]
        self.report.late_compilations = compilations() - compiled
        forms.forget()
        return self.report


_open = []


def _start():
    _open.append(_RankWatch())


def _stop():
    return _open.pop().close()


@contextmanager
def watching(layout=ONE):
    """Gives a list, which afterwards holds each rank's report."""

    def everywhere(function):
        return [function()] if layout == ONE else simulated.run_on_ranks(layout, function)

    reports = []
    everywhere(_start)
    try:
        yield reports
    finally:
        reports += everywhere(_stop)


@contextmanager
def on_the_tuned_path(layout=ONE):
    """Every form is checked at start-up and passes, nothing is compiled later, and no dense layer syncs."""
    with watching(layout) as reports:
        yield reports
    for report in reports:
        assert report.choices and not report.failures, report.failures
        assert not report.late_choices, report.late_choices
        assert not report.late_compilations
        assert report.passes["forward"] and report.passes["backward"]
