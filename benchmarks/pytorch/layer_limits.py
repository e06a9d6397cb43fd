"""The fused layers of compiled models that have the most time over their limit. compiled_models.py prints them."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from benchmarks import limits
from fe_tuner.cli.output import table
from fe_tuner.gpu.system.device import open_device
from fe_tuner.pytorch import comparing
from fe_tuner.pytorch.compile.replay import replayer
from fe_tuner.pytorch.op import Layer

Row = dict[str, Any]

_SHOWN, _ROUNDS = 10, 5


def measure(step: Callable[[], object]) -> list[Row]:
    """Each layer that the step calls, timed between other kernels on the tensors of its first call."""
    calls: dict[Layer, Callable[[], object]] = {}
    called, run = list[Layer](), Layer.__call__

    def watched(layer: Layer, *tensors: torch.Tensor, **out: torch.Tensor) -> torch.Tensor:
        if layer.resizable:  # the others are attention, and the passes of training
            calls.setdefault(layer, functools.partial(run, layer, *tensors, **out))
            called.append(layer)
        return run(layer, *tensors, **out)

    # A replay would call no layer.
    with mock.patch.object(Layer, "__call__", watched), mock.patch.object(replayer, "is_watched", lambda: True):
        step()
    rows = []
    for layer, call in calls.items():
        [time_us] = comparing.gpu_times(open_device(), [call], _ROUNDS)
        times = {"time_us": time_us, "limit_us": limits.least_time_us(layer.graph)}
        rows.append({"graph": repr(layer.graph), "calls": called.count(layer), **times})
    return rows


def _over_us(row: Row) -> float:
    return row["calls"] * (row["time_us"] - row["limit_us"])


def report(models: dict[str, list[Row]]) -> None:
    rows = sorted((row | {"model": name} for name in models for row in models[name]), key=_over_us, reverse=True)
    cells = (
        [row["model"], row["calls"], f"{row['time_us']:.0f}", f"{row['limit_us']:.0f}", row["graph"]]
        for row in rows[:_SHOWN]
    )
    if rows:
        table(["model", ">calls", ">us", ">limit", "the layers with the most time over their limit"], cells)
