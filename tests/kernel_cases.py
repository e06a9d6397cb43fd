"""Seeded random graphs, each with a program of the depthwise kernels, the copies, the separate epilogue or the norm."""

import math

from feature_cases import fused, random_matmul, random_norm, random_norm_of_training
from form_cases import CASES
from support import small_convolution

from fe_tuner.candidates import depthwise, norms
from fe_tuner.candidates.forms.fusion import split_program
from fe_tuner.candidates.forms.rules import all_forms

RULES = [name for name in CASES if name != "split_keys"]  # which ends with a kernel in CUDA


def depthwise_case(random, **choices):
    choices = {"groups": [3, 8, 12, 34], "taps": [1, 2, 3, 5], "layouts": ["nhwc"] * 3 + ["nchw"]} | choices
    graph = fused(random, small_convolution(random, [1], [1], **choices))
    return graph, random.choice(list(depthwise.direct_programs(graph, constant_weights=random.random() < 0.3)))


def form_case(random, rule):
    while True:
        graph = CASES[rule](random)
        graph = fused(random, graph) if random.random() < 0.5 else graph
        if forms := [form for form in all_forms(graph) if (form.before or form.after) and not form.finish]:
            return graph, random.choice(forms).program(random.random() < 0.3)


def epilogue_case(random):
    while True:
        is_matmul, dtype = random.random() < 0.25, random.choice(["float16", "bfloat16", "float32"])
        graph = random_matmul(random, dtype) if is_matmul else fused(random, small_convolution(random))
        if graph.bare:
            return graph, split_program(graph)


def training_norm_case(random, op, gpu, large=False, most_blocks=math.inf):
    while True:
        program = random.choice(norms.programs(graph := random_norm_of_training(random, op, large), gpu))
        if max(kernel.blocks for kernel in program.kernels) <= most_blocks:
            return graph, program


def norm_case(random, gpu, large=False, most_blocks=math.inf):
    while True:
        graph = random_norm(random, large)
        tiling = random.choice(norms.tilings(graph, gpu))
        tiling = tiling._replace(parts=random.choice([tiling.parts, 3]))
        if tiling.blocks <= most_blocks:
            return graph, norms.program(graph, tiling)
