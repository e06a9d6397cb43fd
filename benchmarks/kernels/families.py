"""The families of kernels that exist in both CUDA and Triton. Each side gives its programs, most promising first."""

from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import NamedTuple

from fe_tuner.candidates import implicit_gemm, norms
from fe_tuner.candidates.implicit_gemm import port as gemm_port
from fe_tuner.candidates.norms import port as norms_port
from fe_tuner.candidates.norms.tiling import tilings
from fe_tuner.hardware import Gpu
from fe_tuner.ops import Graph
from fe_tuner.ops.norm.graph import GroupNorm
from fe_tuner.program import Program

Programs = Callable[[Graph, Gpu, bool], Iterable[Program]]  # takes the graph, the GPU and `constant_weights`


class Family(NamedTuple):
    cuda: Programs
    port: Programs


def _gemm(module: ModuleType, graph: Graph, gpu: Gpu, constant_weights: bool) -> list[Program]:
    return [candidate.program for candidate in module.candidates(graph, gpu, constant_weights)]


def _norms(module: ModuleType, graph: Graph, gpu: Gpu, constant_weights: bool) -> list[Program]:
    return [module.program(graph, each) for each in tilings(graph, gpu)] if isinstance(graph, GroupNorm) else []


FAMILIES = {
    "gemm": Family(partial(_gemm, implicit_gemm), partial(_gemm, gemm_port)),
    "norms": Family(partial(_norms, norms), partial(_norms, norms_port)),
}
