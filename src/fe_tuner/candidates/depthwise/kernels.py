"""How the depthwise kernels divide a channels-last graph among their threads."""

import functools
from pathlib import Path

from ...hardware import SM_REGISTERS
from ...ops.conv.graph import Convolution
from ...ops.cuda_epilogue import fused_source
from ...ops.kernel import Kernel, cuda_source, dtype_code
from ...program import Choice, Program
from .strips import Strips, is_large

_STRIPS, _CONVOLVE, _WGRAD, _SUM = (
    Path(__file__).with_name(name) for name in ("strips.cuh", "convolve.cu", "wgrad.cu", "sum_parts.cu")
)
_THREADS, _SUM_THREADS = 256, 512
_MOST_SHARED_BYTES, _MOST_INPUTS, _MOST_STRIPS = 48 * 1024, 96, 2**30
_MOST_TURNS, _MOST_UNROLLED = 8, 256  # strips for a thread that keeps a filter; products
_WGRAD_THREADS, _CONVOLVE_THREADS = (2**16, 2**17), 2**17  # to aim for; 2**17 fill a large GPU once
# Channels for each thread, and the longest strip.
_FOR_SMALL = ((1, 4), (2, 4), (1, 2), (1, 8), (2, 8), (4, 8))
_FOR_LARGE = ((4, 16), (2, 16), (2, 8), (4, 8), (8, 8))
# The same two numbers, and the most lanes. Small blocks have few filters to fetch, and many of them fit on an SM.
_IN_SMALL_BLOCKS = ((4, 16, 8), (2, 16, 16), (4, 16, 32), (2, 16, 32), (4, 8, 32))
_SMALL_BLOCK, _MOST_RESIDENT = 128, 6
_kernel = functools.partial(Kernel, may_start_early=True)


class Tiling(Strips):
    @property
    def span(self) -> int:
        """The inputs that a strip needs of one row, at most."""
        row = self.axes[-1]
        return self.length * (1 if self.transposed else row.stride) + (row.taps - 1) * row.dilation

    @property
    def fits(self) -> bool:
        return self.span <= _MOST_INPUTS and self.strips < _MOST_STRIPS and self.lanes(1) > 0

    def lanes(self, most: int) -> int:
        """How many vectors of channels lie side by side in a block."""
        most = min(most, _MOST_SHARED_BYTES // (4 * self.width * self.taps) - 1)
        return next((count for count in range(most, 0, -1) if not self.vectors % count), 0)

    def source(self, kernel: Path, **constants: int) -> str:
        stride = self.axes[-1].stride
        axes = zip(("DEPTH_AXIS", "HEIGHT_AXIS", "WIDTH_AXIS"), (", ".join(map(str, axis)) for axis in self.axes))
        return fused_source(
            self.graph,
            _STRIPS,
            kernel,
            **dict(axes) | constants | {"CHANNELS": self.graph.groups},
            BATCH=self.graph.image_shape[0],
            TRANSPOSED=int(self.transposed),
            WIDTH=self.width,
            LENGTH=self.length,
            STEP=self.length // stride if self.transposed else self.length * stride,
        )

    def choices(self, kind: str, name: str, value: int) -> tuple[Choice]:
        words = f"depthwise kernel (channels={{channels}}, strip={{strip}}, {name}={{{name}}})"
        return (Choice.of(kind, words, channels=self.width, strip=self.length, **{name: value}),)


def convolve(tiling: Tiling, operands: tuple[str, ...]) -> Program:
    lanes, threads = tiling.lanes(64), tiling.strips * tiling.vectors
    turns = max(1, min(_MOST_TURNS, threads // _CONVOLVE_THREADS))
    # Few threads mostly wait for their loads, so each asks for all at once. A row that it should skip reads as zeros.
    at_once = threads < _CONVOLVE_THREADS and tiling.taps * tiling.length * tiling.width <= _MOST_UNROLLED
    at_once &= not tiling.transposed or set(tiling.graph.stride) == {1}
    settings = {"ALL_ROWS_AT_ONCE": int(at_once), "RESIDENT": 2 if at_once else 0}
    kernel = _convolving(tiling, operands, _THREADS, lanes, turns, settings)
    return Program((kernel,), (), tiling.choices("depthwise", "turns", turns))


def convolve_in_small_blocks(tiling: Tiling, operands: tuple[str, ...], most_lanes: int) -> Program:
    lanes, registers = tiling.lanes(most_lanes), 24 + tiling.width * (tiling.length + tiling.span)
    settings = {"ALL_ROWS_AT_ONCE": 0, "RESIDENT": min(_MOST_RESIDENT, SM_REGISTERS // (registers * _SMALL_BLOCK))}
    kernel = _convolving(tiling, operands, _SMALL_BLOCK, lanes, 1, settings)
    return Program((kernel,), (), tiling.choices("depthwise_small_blocks", "lanes", lanes))


def _convolving(
    tiling: Tiling, operands: tuple[str, ...], most_threads: int, lanes: int, turns: int, settings: dict[str, int]
) -> Kernel:
    counts = range(most_threads // lanes, most_threads // 2 // lanes - 1, -1)
    slots = max(counts, key=lambda count: _filled(count * lanes))
    blocks = -(-tiling.strips // (slots * turns)) * (tiling.vectors // lanes)
    source = tiling.source(_CONVOLVE, LANES=lanes, SLOTS=slots, TURNS=turns, **settings)
    return _kernel("depthwise", source, operands, blocks, lanes * slots)


def _filled(threads: int) -> float:
    return threads / (-(-threads // 32) * 32)


def wgrad(tiling: Tiling, operands: tuple[str, ...], threads: int) -> Program:
    (x, dy, dw), row, result = operands, tiling.axes[-1], tiling.graph.result
    threads_in_part = tiling.vectors * tiling.taps // row.taps
    turns = min(tiling.strips, -(-tiling.strips * threads_in_part // threads))
    parts = -(-tiling.strips // turns)
    slices = min(_SUM_THREADS // 8, 1 << (parts // 8).bit_length())
    source = tiling.source(_WGRAD, THREADS=_THREADS, LANES=tiling.lanes(32), PARTS=parts, TURNS=turns)
    constants = {"DTYPE": dtype_code(result.dtype), "CHANNELS": tiling.graph.groups, "TAPS": tiling.taps}
    summing = cuda_source(_SUM, THREADS=_SUM_THREADS, PARTS=parts, SLICES=slices, **constants)
    steps = (
        _kernel("depthwise_wgrad", source, (x, dy, "parts'"), -(-parts * threads_in_part // _THREADS), _THREADS),
        _kernel("sum_parts", summing, ("parts'", dw), -(-result.span * slices // _SUM_THREADS), _SUM_THREADS),
    )
    spreads = row.outputs % tiling.length > 0  # a strip that sticks out has zeros for gradients
    return Program(steps, (("parts'", 4 * parts * result.span),), tiling.choices("depthwise", "turns", turns), spreads)


def _in_small_blocks(graph: Convolution, operands: tuple[str, ...]) -> list[Program]:
    tilings = [(Tiling(graph, width, length).evened(), lanes) for width, length, lanes in _IN_SMALL_BLOCKS]
    return [convolve_in_small_blocks(tiling, operands, lanes) for tiling, lanes in tilings if tiling.fits]


def variants(graph: Convolution, operands: tuple[str, ...]) -> list[Program]:
    """A program for each tiling that fits. The operands are the buffers of the graph's inputs and output."""
    tilings = [Tiling(graph, *shape).evened() for shape in (_FOR_LARGE if is_large(graph) else _FOR_SMALL)]
    tilings = [tiling for tiling in tilings if tiling.fits]
    if graph.op == "conv_wgrad":
        counts = _WGRAD_THREADS if is_large(graph) else _WGRAD_THREADS[:1]
        programs = [wgrad(tiling, operands, threads) for threads in counts for tiling in tilings]
    else:
        in_small_blocks = _in_small_blocks(graph, operands) if is_large(graph) else []
        others = [convolve(tiling, operands) for tiling in tilings]
        programs = in_small_blocks[:2] + others[:1] + in_small_blocks[2:] + others[1:]
    return list({program.choices: program for program in programs}.values())
