"""The figures of `benchmark`, and what they mean."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

_NOTICEABLE = 1.03
_HOST_BOUND = 1.15  # the time when called, over that in a CUDA graph
_ROUGH = 0.01  # a standard error that is worth a word
_LAYERS_SHOWN = 5
_SIDES = ("eager", "torch.compile", "reduce-overhead", "fe_tuner")


class Times(NamedTuple):
    eager_ms: float
    compiled_ms: float
    ours_ms: float
    gain: float  # over torch.compile: the median ratio, of turns
    error: float  # the gain's standard error, as a share of it

    @property
    def gain_over_the_best(self) -> float:
        return min(self.gain, self.eager_ms / self.ours_ms)


class LayerGain(NamedTuple):
    graph: str
    calls: int  # in one step
    pytorch_us: float
    ours_us: float

    @property
    def saved_us(self) -> float:
        return self.calls * (self.pytorch_us - self.ours_us)


@dataclass(frozen=True, repr=False)
class Verdict:
    """The result of `benchmark`. `errors` has each compiled side's relative difference from eager."""

    setting: str
    options: dict[str, Any]
    called: Times
    in_cuda_graph: Times | None
    errors: dict[str, float] | None  # None if the outputs are random
    outputs_agree: bool | None
    layers: tuple[LayerGain, ...]  # those on plans, by the time that they save
    why_no_cuda_graph: str = ""
    method: str | None = None  # that was timed in the place of the module's own call
    reduce_overhead_ms: float | None = None  # of torch.compile in that mode, when called
    peak_bytes: dict[str, int] = field(default_factory=dict)  # reserved by each side, with its weights
    is_replayed: bool = False

    @property
    def gain(self) -> float:
        """The better time of eager and plain torch.compile over ours, when called."""
        return self.called.gain_over_the_best

    @property
    def host_bound(self) -> bool:
        return self.in_cuda_graph is not None and self.called.ours_ms > _HOST_BOUND * self.in_cuda_graph.ours_ms

    @property
    def untouched(self) -> float:
        """The share of our step that is spent outside plans."""
        on_plans_ms = sum(layer.calls * layer.ours_us for layer in self.layers) / 1000
        return max(0.0, 1 - on_plans_ms / (self.in_cuda_graph or self.called).ours_ms)

    @property
    def code(self) -> str | None:
        """The `torch.compile` line to use, or None if there is no gain."""
        options = self.options
        if self.outputs_agree is False or self.gain < _NOTICEABLE or not (self.layers or self.is_replayed):
            return None
        model = f"model.{self.method}" if self.method else "model"
        return f'{model} = torch.compile({model}, backend="fe_tuner"' + (f", options={options!r})" if options else ")")

    def __repr__(self) -> str:
        lines = [self.setting, "", _row("", *_SIDES, "gain")]
        for way, times in (("called, ms", self.called), ("in a CUDA graph", self.in_cuda_graph)):
            if times:
                reducing = self.reduce_overhead_ms if times is self.called else None
                found = (times.eager_ms, times.compiled_ms, reducing, times.ours_ms)
                lines.append(_row(way, *(f"{ms:.3f}" if ms else "" for ms in found), f"{times.gain:.2f}x"))
            else:
                lines.append(f"It cannot run in a CUDA graph: {self.why_no_cuda_graph}")
        if self.peak_bytes:
            lines.append(_row("peak memory, MB", *(f"{self.peak_bytes[side] / 1e6:.0f}" for side in _SIDES)))
        if gainers := [layer for layer in self.layers[:_LAYERS_SHOWN] if layer.saved_us > 0]:
            lines += ["", f"{'calls':>5}{'PyTorch, us':>13}{'ours, us':>10}  the layers that gained most"]
            lines += [f"{calls:5}{theirs:13.1f}{ours:10.1f}  {graph}" for graph, calls, theirs, ours in gainers]
        return "\n".join([*lines, "", *self._conclusions()])

    def _conclusions(self) -> list[str]:
        lines = [f"About {self.untouched:.0%} of the step is spent outside plans, where tuning cannot help."]
        if self.errors is None:
            lines.append("The outputs are random, so they were not compared.")
        else:
            ours, theirs = self.errors["fe_tuner"], self.errors["torch.compile"]
            lines.append(f"The outputs differ from eager's by {ours:.1e}, and torch.compile's by {theirs:.1e}.")
        if self.host_bound:
            lines.append("The host is the bottleneck: the GPU waits for Python.")
            lines.append("Once you have compiled and called the model, summary(model) says what is not replayed.")
        if (error := self.called.error) > _ROUGH:
            lines.append(f"The times varied, so the gain when called may be off by about {2 * error:.0%}.")
        if self.outputs_agree is False:
            return [*lines, "THE OUTPUTS DISAGREE. Do not use fe_tuner on this model."]
        return [*lines, f"Use: {self.code}" if self.code else "There is no gain for this model at this size."]


def _row(label: str, *cells: str) -> str:
    return f"{label:16}" + "".join(cell.rjust(width) for cell, width in zip(cells, (10, 15, 17, 10, 8)))
