"""Seeded random graphs, each with a program of the depthwise kernels, the copies or the separate epilogue."""

from feature_cases import fused, random_matmul
from form_cases import CASES
from support import small_convolution

from fe_tuner.candidates import depthwise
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
