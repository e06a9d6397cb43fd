"""Runs a PyTorch model's convolutions and attention on stored plans. docs/pytorch.md is the manual."""

import importlib.util

from ..errors import SetupError
from ..gpu.system.versions import release

if not importlib.util.find_spec("torch"):
    raise SetupError("fe_tuner.pytorch needs PyTorch 2.9 or later. Run: pip install torch")

import torch

if release(torch.__version__) < (2, 9):
    raise SetupError(f"fe_tuner.pytorch needs PyTorch 2.9 or later, not {torch.__version__}. Run: pip install -U torch")

from .api.shipping import load, refresh, save
from .api.tracing import recording, trace
from .benchmarking import benchmark
from .eager.acceleration import accelerate, summary, undo

__all__ = ["accelerate", "benchmark", "load", "recording", "refresh", "save", "summary", "trace", "undo"]
