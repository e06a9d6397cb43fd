"""Our attention kernels as Programs."""

import dataclasses
import math
from pathlib import Path

from ...ops.attention import kernels
from ...ops.attention.spec import AttentionSpec
from ...ops.kernel import HEADERS, QUICK_MATH, Kernel, cuda_source, element_constants
from ...ops.tensor import Tensor, packed
from ...program import Program
from .tiling import Launch, Problem

NAME = "attention"
_HERE = Path(__file__).parent
_ELEMENTS = (QUICK_MATH, HEADERS / "vectors.cuh")
_TEAM = (*_ELEMENTS, HEADERS / "warps.cuh", HEADERS / "fragments.cuh", _HERE / "tiles.cuh", _HERE / "team.cuh")
_MERGE_THREADS, _SPLITS_FOR_A_THREAD = 128, 8


def program(problem: Problem, launch: Launch, key_launch: Launch | None = None) -> Program:
    """The forward pass, or with `key_launch` the backward pass."""
    graph, splits = problem.graph, launch.tiling.splits
    rows, made = math.prod(graph.q[:3]), list[Tensor]()
    if splits > 1:
        made.append(packed("split_sums'", (rows * splits * (graph.q if graph.backward else graph.v)[3],), "float32"))
        made.append(packed("split_weights'", (rows * splits * 2,), "float32"))
    if graph.backward:
        made.append(packed("row_terms'", (graph.q[0] * graph.groups * _term_rows(graph) * 2,), "float32"))
    first, last = tuple[Kernel, ...](), tuple[Kernel, ...]()
    if graph.ragged:  # these check the offsets, and fill the tokens that no sequence owns
        unmasked = dataclasses.replace(graph, mask=None, bias=None)
        first, last = kernels.prepare(unmasked), kernels.settle(unmasked, recomputes=False)
        made += unmasked.temporaries
    tensors = (*graph.inputs, *graph.outputs, *made)

    steps = [_team_kernel(problem, launch, tensors), *([_merge(graph, splits, tensors)] if splits > 1 else [])]
    choices = [launch.tiling.choice("attention", "attention kernel")]
    if key_launch:
        steps.append(_team_kernel(problem._replace(kind="key_gradients"), key_launch, tensors))
        choices.append(key_launch.tiling.choice("key_gradients", "for keys"))
    temporaries = tuple((tensor.name, tensor.nbytes) for tensor in made)
    return Program((*first, *steps, *last), temporaries, tuple(choices), source=NAME)


def _term_rows(graph: AttentionSpec) -> int:
    """The rows of a group, made even, since their terms are copied two at a time."""
    return -(-graph.q[1] // graph.groups * graph.q[2] // 2) * 2


def _constants(graph: AttentionSpec, tensors: tuple[Tensor, ...]) -> dict[str, object]:
    own = {"GROUPS": graph.groups, "BACKWARD": int(graph.backward), "RAGGED": int(bool(graph.ragged))}
    return kernels.constants_for(graph, tensors) | element_constants(graph.dtype) | own


def _team_kernel(problem: Problem, launch: Launch, tensors: tuple[Tensor, ...]) -> Kernel:
    graph, constants = problem.graph, _constants(problem.graph, tensors)
    constants |= {name.upper(): value for name, value in launch.tiling._asdict().items()}
    for name in ("tile_count", "most_steps", "teams", "team_bytes", "resident"):
        constants[name.upper()] = getattr(launch, name)
    constants["MEMBERS"] = str(constants["PARAMETERS"]).replace(",", ";")
    constants["ARGUMENTS"] = ", ".join(map(kernels.variable, tensors))
    constants |= {"EXACT": int(problem.exact), "TERM_ROWS": _term_rows(graph)}
    return Kernel(
        f"attention_{problem.kind}",
        cuda_source(*_TEAM, _HERE / f"{problem.kind}.cu", **constants),
        tuple(tensor.name for tensor in tensors),
        launch.blocks,
        32 * launch.tiling.warps * launch.teams,
        shared_bytes=launch.team_bytes * launch.teams,
        may_start_early=True,
        tf32=graph.dtype == "float32" and not problem.exact,
    )


def _merge(graph: AttentionSpec, splits: int, tensors: tuple[Tensor, ...]) -> Kernel:
    lanes = (graph.q if graph.backward else graph.v)[3] // 4
    slices = min(-(-splits // _SPLITS_FOR_A_THREAD), 512 // lanes) or 1
    block_rows = 1 if slices > 1 else -(-_MERGE_THREADS // lanes)
    own = {"SPLITS": splits, "SLICES": slices, "BLOCK_ROWS": block_rows}
    source = cuda_source(*_ELEMENTS, _HERE / "merge.cu", **_constants(graph, tensors) | own)
    sizes = (-(-math.prod(graph.q[:3]) // block_rows), lanes * slices * block_rows)
    return Kernel("attention_merge", source, tuple(tensor.name for tensor in tensors), *sizes, may_start_early=True)
