"""Seeded random graphs, each with a program of the kernels in Triton."""

import math

from feature_cases import fused, random_matmul, random_norm
from form_cases import CASES
from support import small_convolution

from fe_tuner.candidates.depthwise import port as depthwise
from fe_tuner.candidates.forms.form import Form
from fe_tuner.candidates.forms.fusion import finished_by_a_kernel
from fe_tuner.candidates.forms.port import remap_kernel
from fe_tuner.candidates.forms.rules import all_forms
from fe_tuner.candidates.norms import port as norms
from fe_tuner.candidates.norms.tiling import tilings
from fe_tuner.hardware import Gpu

H200 = Gpu("NVIDIA H200", "9.0", 132)
RULES = [name for name in CASES if name != "split_keys"]  # which ends with a kernel in CUDA


def depthwise_case(random, **choices):
    choices = {"groups": [3, 8, 12, 34], "taps": [1, 2, 3, 5], "layouts": ["nhwc"] * 3 + ["nchw"]} | choices
    graph = fused(random, small_convolution(random, [1], [1], **choices))
    return graph, random.choice(list(depthwise.direct_programs(graph, constant_weights=random.random() < 0.3)))


def norm_case(random, gpu=H200, large=False, most_blocks=math.inf):
    while True:
        graph = random_norm(random, large)
        tiling = random.choice(tilings(graph, gpu))
        tiling = tiling._replace(parts=random.choice([tiling.parts, 3]))
        if tiling.blocks <= most_blocks:
            return graph, norms.program(graph, tiling)


def form_case(random, rule):
    while True:
        graph = CASES[rule](random)
        graph = fused(random, graph) if random.random() < 0.5 else graph
        if forms := [form for form in all_forms(graph) if (form.before or form.after) and not form.finish]:
            return graph, random.choice(forms).program(random.random() < 0.3, remap_kernel)


def separate_epilogue(graph, kernel=remap_kernel):
    operands = tuple(tensor.name for tensor in graph.bare.inputs + graph.bare.outputs)
    return finished_by_a_kernel(graph, Form((), graph.bare, operands, (), ())).program(False, kernel)


def epilogue_case(random):
    while True:
        is_matmul, dtype = random.random() < 0.25, random.choice(["float16", "bfloat16", "float32"])
        graph = random_matmul(random, dtype) if is_matmul else fused(random, small_convolution(random))
        if graph.bare:
            return graph, separate_epilogue(graph)
