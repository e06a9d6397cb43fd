"""Reads an epilogue's operands, computes it in float32, and writes its outputs.

`tensors` are the operands and then the outputs, and `at` is each element's offset in an output. `sample_start` is its
sample times the number of channels. Both it and `channel` must be in range where `wanted` is not, and have the rank of
`y`. `triton_kernel.epilogue_constants` gives the constants.

Operands keep their types until they are used, so that a kernel can ask for them early and need not wait.
"""

import triton
import triton.language as tl


@triton.jit
def read_coefficients(tensors: tl.tuple, sample_start: tl.tensor, channel: tl.tensor, KINDS: tl.constexpr) -> tl.tuple:
    """The operands that do not vary by element, with zeros in the places of the others."""
    operands = ()  # type: tl.tuple
    for place in tl.static_range(len(KINDS)):
        if KINDS[place] == "element":
            operands += (tl.cast(0.0, tl.float32),)
        elif KINDS[place] == "sample":
            operands += (tl.load(tensors[place] + sample_start + channel),)
        elif KINDS[place] == "channel":
            operands += (tl.load(tensors[place] + channel),)
        else:
            operands += (tl.load(tensors[place]),)
    return operands


@triton.jit
def read_elements(
    coefficients: tl.tuple, tensors: tl.tuple, at: tl.tensor, wanted: tl.tensor, KINDS: tl.constexpr
) -> tl.tuple:
    """All operands, given the coefficients."""
    operands = ()  # type: tl.tuple
    for place in tl.static_range(len(KINDS)):
        if KINDS[place] == "element":
            operands += (tl.load(tensors[place] + at, wanted),)
        else:
            operands += (coefficients[place],)
    return operands


@triton.jit
def computed(y: tl.tensor, operands: tl.tuple, COMPUTE: tl.constexpr) -> tl.tuple:
    floats = ()  # type: tl.tuple
    for place in tl.static_range(len(operands)):
        floats += (operands[place].to(tl.float32),)
    return COMPUTE(y, floats)


@triton.jit
def write_outputs(
    y: tl.tensor, operands: tl.tuple, tensors: tl.tuple, at: tl.tensor, wanted: tl.tensor, COMPUTE: tl.constexpr
) -> tl.tensor:
    """Returns the first as it is stored."""
    outputs = computed(y, operands, COMPUTE)
    for place in tl.static_range(len(outputs)):
        tl.store(tensors[len(operands) + place] + at, outputs[place], wanted)
    return outputs[0].to(tensors[len(operands)].dtype.element_ty)


@triton.jit
def finish(
    y: tl.tensor,
    tensors: tl.tuple,
    at: tl.tensor,
    sample_start: tl.tensor,
    channel: tl.tensor,
    wanted: tl.tensor,
    KINDS: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> None:
    """The three steps in one. To finish many times, take them apart, since no load moves across a store."""
    operands = read_elements(read_coefficients(tensors, sample_start, channel, KINDS), tensors, at, wanted, KINDS)
    write_outputs(y, operands, tensors, at, wanted, COMPUTE)
