"""Brings an entry of an earlier format up to date as it is read. Its file stays as it is."""

from typing import Any

from ..ops import rebuild
from ..ops.attention.graph import Attention
from ..ops.product import Product
from ..program import CudnnStep, Program, Recipe
from .labels import choices_of

Fields = dict[str, Any]

_WRONG_ON_HARD_INPUTS = "no plan is right on very negative attention scores"


def from_format_1(data: Fields) -> Fields:
    """Fills in the fields that its first release lacked, and adds the kernels that today's plans would have."""
    program = _program(data["program"])
    recipe = data.get("recipe") or Recipe.of(program, 0, listed=data["effort"]["search"] != "deep")._asdict()
    defaults: Fields = {"sources": {}, "comparisons": [], "other_names": []}
    compiled = dict(zip(program.steps, data["blobs"], strict=True))
    updated = _with_todays_kernels(program, data["problem"])
    withdrawn = next((each for each in data["caveats"] if each.startswith(_WRONG_ON_HARD_INPUTS)), "")
    if _may_read_early(program, data):
        if graph := rebuild(data["problem"]):
            updated = updated.fenced(graph)
        else:  # a user's own pygraph
            withdrawn = "it may read an input before the kernel ahead of it has ended"
    # cuDNN's graph is the same, though it may now read copies. A kernel with no blob is compiled when it is loaded.
    blobs = [
        compiled.get(step) or (compiled[program.cudnn_step] if isinstance(step, CudnnStep) and not step.graph else "")
        for step in updated.all_steps
    ]
    return (defaults | data) | {
        "effort": {"timer": 1, "gave_up": False} | data["effort"],
        "recipe": recipe | {"variant": program.variant},
        "program": updated.to_json(),
        "blobs": blobs,
        "withdrawn": withdrawn,
    }


def _may_read_early(program: Program, data: Fields) -> bool:
    """Whether cuDNN compiled a step for Hopper with operands in its epilogue. No search checked for that fault."""
    compiled = [step for step in program.steps if isinstance(step, CudnnStep) and "KERNEL_CFG" in dict(step.knobs)]
    if data["gpu"]["capability"] != "9.0" or not compiled:
        return False
    if data["problem"]["op"] == "pygraph":
        return any(len(node["inputs"]) > 1 and node["type"] == "POINTWISE" for node in data["problem"]["nodes"])
    graphs = (step.graph or rebuild(data["problem"]) for step in compiled)
    return any(isinstance(graph, Product) and graph.inputs != graph.factors for graph in graphs)


def _program(data: Fields) -> Program:
    steps = [
        {"may_start_early": "await_previous_kernel();" in step["source"]} | step if step["kind"] == "kernel" else step
        for step in data["steps"]
    ]
    fields = data | {"steps": steps, "choices": choices_of(data["form"])}
    del fields["form"]
    program = Program.from_json(fields)
    if "source" not in data and program.form:  # only these two sources made forms
        return program._replace(source="forms" if program.uses_cudnn else "depthwise")
    return program


def _with_todays_kernels(program: Program, problem: Fields) -> Program:
    if program.spreads_nonfinite:
        return program.mended(rebuild(problem))
    if "sdpa" not in problem["op"] or program.form or not isinstance(graph := rebuild(problem), Attention):
        return program
    # Kernels that were stored compiled are kept, apart from the one that now mends FP8's padding.
    outdated = "settle_padding" if graph.fp8 and not graph.backward else None
    stored = {kernel.name: kernel for kernel in program.kernels if kernel.name != outdated}
    todays = Program.plain(graph, program.cudnn_step)
    steps = tuple(step if isinstance(step, CudnnStep) else stored.get(step.name, step) for step in todays.steps)
    return todays._replace(steps=steps)
