"""The families of kernels that exist in both CUDA and Triton. Each side gives its programs, most promising first."""

from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import NamedTuple

from fe_tuner.candidates import depthwise, implicit_gemm, norms
from fe_tuner.candidates.depthwise import port as depthwise_port
from fe_tuner.candidates.depthwise.form import has_kernels
from fe_tuner.candidates.forms import port as forms_port
from fe_tuner.candidates.forms import remap_kernel
from fe_tuner.candidates.forms.form import Form
from fe_tuner.candidates.forms.fusion import finished_by_a_kernel
from fe_tuner.candidates.forms.rules import all_forms
from fe_tuner.candidates.implicit_gemm import port as gemm_port
from fe_tuner.candidates.norms import port as norms_port
from fe_tuner.candidates.norms.tiling import tilings
from fe_tuner.hardware import Gpu
from fe_tuner.ops import Graph
from fe_tuner.ops.norm.graph import GroupNorm
from fe_tuner.ops.product import Product
from fe_tuner.program import Program

Programs = Callable[[Graph, Gpu, bool], Iterable[Program]]  # takes the graph, the GPU and `constant_weights`

_MOST_FORMS = 3


class Family(NamedTuple):
    cuda: Programs
    port: Programs


def _depthwise(module: ModuleType, graph: Graph, gpu: Gpu, constant_weights: bool) -> Iterable[Program]:
    return module.direct_programs(graph, constant_weights)


def _gemm(module: ModuleType, graph: Graph, gpu: Gpu, constant_weights: bool) -> list[Program]:
    return [candidate.program for candidate in module.candidates(graph, gpu, constant_weights)]


def _norms(module: ModuleType, graph: Graph, gpu: Gpu, constant_weights: bool) -> list[Program]:
    return [module.program(graph, each) for each in tilings(graph, gpu)] if isinstance(graph, GroupNorm) else []


def _copies(module: ModuleType, graph: Graph, gpu: Gpu, constant_weights: bool) -> list[Program]:
    forms = [] if has_kernels(graph) or not graph.has_forms else all_forms(graph)
    forms = [form for form in forms if not form.inner.compiles_every_plan]
    programs = (form.program(constant_weights, module.remap_kernel) for form in forms if form.before or form.after)
    return [each for each in programs if not all(kernel.weights_only for kernel in each.kernels)][:_MOST_FORMS]


def _epilogue(module: ModuleType, graph: Graph, gpu: Gpu, constant_weights: bool) -> list[Program]:
    if not isinstance(graph, Product) or not graph.bare or has_kernels(graph):
        return []
    operands = tuple(tensor.name for tensor in graph.bare.inputs + graph.bare.outputs)
    return [finished_by_a_kernel(graph, Form((), graph.bare, operands, (), ())).program(False, module.remap_kernel)]


FAMILIES = {
    "depthwise": Family(partial(_depthwise, depthwise), partial(_depthwise, depthwise_port)),
    "gemm": Family(partial(_gemm, implicit_gemm), partial(_gemm, gemm_port)),
    "norms": Family(partial(_norms, norms), partial(_norms, norms_port)),
    "copies": Family(partial(_copies, remap_kernel), partial(_copies, forms_port)),
    "epilogue": Family(partial(_epilogue, remap_kernel), partial(_epilogue, forms_port)),
}
