"""Group norms with SiLU, against three passes over their tensor at the GPU's copy rate.

python -m benchmarks.search.norms
"""

import functools
import tempfile

import fe_tuner
from benchmarks import limits, peer, two_ways
from fe_tuner.cli.output import table

SHAPES = [
    (1, 512, 128, 128),
    (8, 320, 64, 64),
    (2, 960, 64, 64),
    (1, 128, 512, 512),
    (1, 64, 96, 96, 96),
    (4, 256, 512, 512),
]


def row(shape: tuple[int, ...], layout: str, cache: str) -> list[str]:
    graph = fe_tuner.group_norm(shape, groups=32, activation="silu", layout=layout)
    call = functools.partial(fe_tuner.tune(graph, cache=cache), *peer.random_inputs(graph))
    [times] = two_ways.gpu_times({"plan": call}).values()
    passes_us = 3 * graph.outputs[0].nbytes / limits.bytes_per_us()
    cells = [" / ".join(f"{time / unit:.{digits}f}" for time in times) for unit, digits in ((1, 1), (passes_us, 2))]
    return ["x".join(map(str, shape)), layout, str(graph.outputs[0].nbytes >> 20), *cells]


if __name__ == "__main__":
    print(f"{peer.versions()}; {' / '.join(two_ways.WAYS)}")
    with tempfile.TemporaryDirectory() as folder:
        rows = [row(shape, layout, folder) for shape in SHAPES for layout in ("nhwc", "nchw")]
    table(["x", "layout", ">MiB", ">us", ">of three passes"], rows)
