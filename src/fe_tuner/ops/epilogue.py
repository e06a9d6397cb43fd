"""Checks the builders' arguments for an epilogue, which are an expression or a short form of one."""

import keyword
import reprlib
from collections.abc import Mapping
from typing import Any, get_args

from .. import arguments
from ..errors import ArgumentError
from ..fusion import functions
from ..fusion.epilogue import (
    CORE,
    MOST_OPERANDS,
    MOST_OUTPUTS,
    Epilogue,
    Kind,
    Operand,
    ShortForm,
    as_short_form,
    expanded,
)
from ..fusion.expression import Term, parts, text
from ..fusion.syntax import DEFAULT_SLOPE, OTHER_NAMES, contracted, parse
from .tensor import dtype_name, is_fp8

ACTIVATIONS = {name: name for name in functions.ACTIVATIONS}
ACTIVATIONS |= {other: name for other, name in OTHER_NAMES.items() if name in ACTIVATIONS}
ARGUMENTS = (*ShortForm._fields, "out_dtype", "epilogue", "operands")

_FLAGS = [name for name, default in ShortForm._field_defaults.items() if default is False]
_KINDS: dict[str, Kind] = {kind: kind for kind in get_args(Kind)}


def checked_out_dtype(dtype: str, out_dtype: Any) -> str | None:
    """The result's dtype, or None if it is that of the operands."""
    out_dtype = dtype if out_dtype is None else dtype_name(out_dtype, "out_dtype")
    if out_dtype != dtype and not is_fp8(dtype):
        raise ArgumentError(f"out_dtype can differ from dtype only for FP8 operands, not for {dtype}")
    return None if out_dtype == dtype else out_dtype


def checked_epilogue(given: Mapping[str, Any]) -> Epilogue:
    """The epilogue for all of a builder's arguments. Only those that the builder has can make a short form."""
    dtype = dtype_name(given["dtype"])
    out_dtype = checked_out_dtype(dtype, given.get("out_dtype")) or dtype
    vector_dtype = "float32" if is_fp8(out_dtype) else out_dtype
    short = _checked_short_form(given, vector_dtype)
    if given["epilogue"] is None:
        if given["operands"]:
            raise ArgumentError("operands needs an epilogue that reads them")
        epilogue = expanded(short)
    elif others := expanded(short).arguments:
        raise ArgumentError(f"epilogue cannot be given with {next(iter(others))}; write that into the expression")
    else:
        epilogue = _checked_expression(given, vector_dtype)
    if is_fp8(dtype):
        _check_for_fp8(epilogue.short_form, out_dtype)
    return epilogue


def _checked_short_form(given: Mapping[str, Any], vector_dtype: str) -> ShortForm:
    flags: Any = {name: arguments.flag(name, given[name]) for name in _FLAGS if name in given}
    activation = given["activation"]
    if activation is not None:
        activation = arguments.choice("activation", activation, ACTIVATIONS)
    slope = arguments.number("negative_slope", given["negative_slope"])
    if slope != DEFAULT_SLOPE and activation != "leaky_relu":
        raise ArgumentError("negative_slope needs activation='leaky_relu'")
    if not 0 <= slope <= 1:
        raise ArgumentError(f"negative_slope must lie between 0 and 1, not {given['negative_slope']!r}")
    bias_dtype = wider_dtype("bias_dtype", given.get("bias_dtype"), vector_dtype)
    short = ShortForm(activation=activation, negative_slope=slope, bias_dtype=bias_dtype, **flags)
    if short.residual_last and not (short.residual and activation):
        raise ArgumentError("residual_last needs residual=True and an activation")
    if given.get("bias_dtype") is not None and not short.bias:
        raise ArgumentError("bias_dtype needs bias=True; with an epilogue, give an operand the kind 'float32 channel'")
    return short


def _check_for_fp8(short: ShortForm | None, out_dtype: str) -> None:
    if not short:
        raise ArgumentError("epilogue can have only a bias, a residual and an activation when dtype is FP8")
    if short.residual and is_fp8(out_dtype):
        raise ArgumentError("residual has the output's dtype, so with FP8 it needs an out_dtype such as bfloat16")
    if short.channel_scale or short.sample_bias:
        raise ArgumentError("dtype cannot be FP8 with channel_scale or sample_bias")


def checked_terms(
    name: str, source: Any, core: str, operands: tuple[Operand, ...], most: int = MOST_OUTPUTS
) -> tuple[Term, ...]:
    """The outputs of the expression that is the argument `name`, and that starts from `core`."""
    if not isinstance(source, str):
        raise ArgumentError(f"{name} must be text such as 'relu({core} + b)', not {reprlib.repr(source)}")
    try:
        outputs = tuple(map(contracted, parse(source, [core, *(operand.name for operand in operands)])))
    except ArgumentError as error:
        raise ArgumentError(f"{name} {error}") from None
    if not 1 <= len(outputs) <= most:
        allowed = f"1 to {most} outputs" if most > 1 else "one output"
        raise ArgumentError(f"{name} must have {allowed}, not {len(outputs)}")
    for output in outputs:
        if core not in parts(output):
            raise ArgumentError(f"{name} must use {core} in each output, and {text(output)!r} does not")
    return outputs


def read_by(terms: tuple[Term, ...], operands: tuple[Operand, ...]) -> tuple[Operand, ...]:
    return tuple(operand for operand in operands if any(operand.name in parts(term) for term in terms))


def _checked_expression(given: Mapping[str, Any], vector_dtype: str) -> Epilogue:
    operands = checked_operands(given["operands"], vector_dtype)
    outputs = checked_terms("epilogue", given["epilogue"], CORE, operands)
    for operand in operands:
        if not read_by(outputs, (operand,)):
            raise ArgumentError(f"operands has {operand.name!r}, which the epilogue does not use")
    short = as_short_form(outputs[0], operands) if len(outputs) == 1 else None
    if short and short.arguments.keys() <= given.keys() and not _would_swap(short, operands, vector_dtype):
        return short
    return Epilogue(outputs, operands, None)


def _would_swap(short: Epilogue, listed: tuple[Operand, ...], vector_dtype: str) -> bool:
    """Whether the short form takes two operands in another order than is listed, and no check of a call could tell."""
    alike = [
        each.name
        for each in short.operands
        if each.kind == "channel" and (each.is_float32 or vector_dtype == "float32")
    ]
    return alike != [operand.name for operand in listed if operand.name in alike]


def checked_operands(given: Any, vector_dtype: str) -> tuple[Operand, ...]:
    if given is None:
        return ()
    if not isinstance(given, Mapping):
        raise ArgumentError(f"operands must map names to kinds, as {{'b': 'channel'}} does, not {reprlib.repr(given)}")
    if len(given) > MOST_OPERANDS:
        raise ArgumentError(f"operands has {len(given)} names, which is over the limit of {MOST_OPERANDS}")
    return tuple(_checked_operand(name, kind, vector_dtype) for name, kind in given.items())


def _checked_operand(name: Any, kind: Any, vector_dtype: str) -> Operand:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        raise ArgumentError(f"operands has {reprlib.repr(name)}, which Python would not take for a name")
    if name == CORE:
        raise ArgumentError(f"operands cannot have {CORE!r}, which names the result that the epilogue starts from")
    if not isinstance(kind, str):
        raise ArgumentError(
            f"operands must give {name} a kind, one of {', '.join(_KINDS)}, not a {type(kind).__name__}"
        )
    *dtype, word = kind.split(maxsplit=1) or [kind]
    if dtype and dtype[0].lower() in _KINDS:
        dtype, word = [word], dtype[0]
    kind = arguments.choice(f"operands: the kind of {name}", word, _KINDS)
    usual = "float32" if kind == "scalar" else vector_dtype
    is_wider = bool(dtype and wider_dtype(f"operands: the dtype of {name}", dtype[0], usual))
    if is_wider and kind == "element":
        raise ArgumentError(f"operands: {name} has a value for each element, so it has the result's dtype")
    return Operand(name, kind, is_wider)


def wider_dtype(name: str, value: Any, usual: str) -> str | None:
    """The dtype of a vector for each channel: "float32", or None for its usual one."""
    dtype = usual if value is None else dtype_name(value, name)
    if dtype not in (usual, "float32"):
        raise ArgumentError(f"{name} must be {' or '.join(dict.fromkeys((usual, 'float32')))}, not {dtype}")
    return None if dtype == usual else dtype
