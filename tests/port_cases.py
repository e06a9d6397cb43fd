"""Seeded random graphs, each with a program of the kernels in Triton."""

import math

from feature_cases import random_norm

from fe_tuner.candidates.norms import port as norms
from fe_tuner.candidates.norms.tiling import tilings
from fe_tuner.hardware import Gpu

H200 = Gpu("NVIDIA H200", "9.0", 132)


def norm_case(random, gpu=H200, large=False, most_blocks=math.inf):
    while True:
        graph = random_norm(random, large)
        tiling = random.choice(tilings(graph, gpu))
        tiling = tiling._replace(parts=random.choice([tiling.parts, 3]))
        if tiling.blocks <= most_blocks:
            return graph, norms.program(graph, tiling)
