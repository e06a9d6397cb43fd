"""The keys of a workload's graph, and the ways in which their values may be written."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ..arguments import suggestion
from . import numbers

_SHAPE, _PER_DIMENSION = BeforeValidator(numbers.shape), BeforeValidator(numbers.per_dimension)

Shape = Annotated[list[int], _SHAPE, Field(description="a shape such as [32, 3, 224, 224]")]
PerDimension = Annotated[int | list[int], _PER_DIMENSION, Field(description="an integer, or one per spatial dimension")]
Padding = Annotated[
    int | list[Annotated[int | list[int] | str, Field(union_mode="left_to_right")]] | str,
    Field(union_mode="left_to_right", description="an integer, one item per spatial dimension, same, valid or causal"),
    _PER_DIMENSION,
]
Causal = Annotated[bool | str, Field(union_mode="left_to_right", description="true, false, top_left or bottom_right")]
Strides = Annotated[list[int], _SHAPE, Field(description="a stride for each dimension, in elements")]
NamedStrides = Annotated[dict[str, Strides], Field(description="a mapping such as {skip: [6144, 1, 768, 96]}")]
Window = Annotated[int | list[int], BeforeValidator(numbers.one_or_pair), Field(description="an integer or a pair")]
FlagOrShape = Annotated[bool | list[int], _SHAPE, Field(description="true, false or a shape")]
Tokens = Annotated[
    int | bool | list[int],
    Field(union_mode="left_to_right", description="true, false, a number of tokens or a pair of them"),
    BeforeValidator(numbers.tokens),
]
Integer = Annotated[int, BeforeValidator(numbers.whole), Field(description="an integer")]
Number = Annotated[float, Field(description="a number")]
Flag = Annotated[bool, Field(description="true or false")]
Word = Annotated[str, Field(description="a single value")]
Expression = Annotated[str, Field(description='an expression such as "relu(y + b)", in quotes')]
Operands = Annotated[dict[str, str], Field(description="a mapping of names to kinds, such as {b: channel}")]
Time = Annotated[str, Field(description="a time such as 30s")]
Size = Annotated[str, BeforeValidator(numbers.whole), Field(description="a size such as 2GiB")]

_NOT_GIVEN: Any = ()  # pydantic would copy a list for every graph


class Settings(BaseModel):
    """The keys and their types. Which graphs take a key, and its range, is left to the builders and `tune`."""

    model_config = ConfigDict(extra="forbid")

    name: Word = ""
    op: Word = ""
    x: Shape = _NOT_GIVEN
    w: Shape = _NOT_GIVEN
    a: Shape = _NOT_GIVEN
    b: Shape = _NOT_GIVEN
    q: Shape = _NOT_GIVEN
    k: Shape = _NOT_GIVEN
    v: Shape = _NOT_GIVEN
    stride: PerDimension = 1
    padding: Padding = 0
    output_padding: PerDimension = 0
    dilation: PerDimension = 1
    groups: Integer = 1
    causal: Causal = False
    scale: Number = 1.0
    stats: Flag = False
    lengths: Flag = False
    ragged: Tokens = False
    page_size: Integer = 1
    pages: Integer = 1
    window: Window = 1
    mask: FlagOrShape = False
    bias: FlagOrShape = False
    bias_grad: Flag = False
    alibi: Flag = False
    dropout: Number = 0.0
    packed_qkv: Flag = False
    q_strides: Strides = _NOT_GIVEN
    k_strides: Strides = _NOT_GIVEN
    v_strides: Strides = _NOT_GIVEN
    residual: Flag = False
    residual_last: Flag = False
    channel_scale: Flag = False
    sample_bias: Flag = False
    epilogue: Expression = ""
    operands: Operands = _NOT_GIVEN
    prologue: Expression = ""
    gradient: Expression = ""
    keep_gradient: Flag = False
    sums: Expression = ""
    given_stats: Flag = False
    given_sums: Flag = False
    rms: Flag = False
    dx_sum: Flag = False
    x_strides: Strides = _NOT_GIVEN
    y_strides: Strides = _NOT_GIVEN
    other_strides: NamedStrides = _NOT_GIVEN
    eps: Number = 1e-5
    affine: Flag = True
    activation: Word = ""
    negative_slope: Number = 0.0
    out_dtype: Word = ""
    bias_dtype: Word = ""
    affine_dtype: Word = ""
    dtype: Word = ""
    layout: Word = ""
    limit: Integer = 10
    search: Word = ""
    budget: Time = ""
    force: Flag = False
    cold_l2: Flag = False
    max_workspace: Size = ""
    deterministic: Flag = False
    tf32: Flag = True
    forms: Flag = True
    constant_weights: Flag = False
    # Only as axes of a sweep or of buckets.
    batch: Integer = 1
    seq_len: Integer = 1
    q_len: Integer = 1
    kv_len: Integer = 1
    pass_: Word = Field("", alias="pass")


AXES_ONLY = ("batch", "seq_len", "q_len", "kv_len", "pass")
_FIELDS = {field.alias or name: (name, field.description) for name, field in Settings.model_fields.items()}
# A null is the same as the builder's or `tune`'s default.
NULLABLE = (
    *("k", "v", "scale", "page_size", "pages", "window", "activation", "epilogue", "operands"),
    *("out_dtype", "bias_dtype", "affine_dtype", "budget", "max_workspace"),
    *("prologue", "gradient", "sums", "x_strides", "y_strides", "other_strides"),
)
# Names that layers have in frameworks, for what is part of a shape here.
_BELONGS_IN = {
    **dict.fromkeys(
        ("kernel_size", "kernel", "kernel_shape", "ksize", "filter", "filter_size", "filters", "weight"),
        "the filter's shape, as in w: [out channels, in channels / groups, 3, 3]",
    ),
    **dict.fromkeys(
        ("in_channels", "out_channels", "channels", "input", "input_shape"),
        "the shapes, as in x: [batch, in channels, 56, 56] and w: [out channels, in channels / groups, 3, 3]",
    ),
    **dict.fromkeys(("in_features", "out_features"), "the shapes, as in a: [rows, in] and b: [in, out]"),
    **dict.fromkeys(
        ("heads", "num_heads", "num_kv_heads", "head_dim", "head_size"),
        "the shapes of q and k: [batch, heads, length, head size]",
    ),
    "batch_size": "the first place of x, a or q, or in sweep: {batch: [1, 8]}",
}


def convert(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The values in their own types, and a message for each key that is wrong."""
    nulls = {key: None for key in NULLABLE if key in values and values[key] is None}
    try:
        settings = Settings.model_validate({key: value for key, value in values.items() if key not in nulls})
    except ValidationError as error:
        causes = {str(each["loc"][0]): each.get("ctx", {}).get("error") for each in error.errors(include_url=False)}
        faults = {key: _message(key, values[key], cause) for key, cause in causes.items()}
        return convert({key: value for key, value in values.items() if key not in faults})[0], faults
    return {key: getattr(settings, _FIELDS[key][0]) for key in values} | nulls, {}


def _message(key: str, value: Any, cause: Exception | None) -> str:
    if isinstance(cause, numbers.Ambiguous):
        return f"{key} is ambiguous as {_abridged(value)}; {cause}"
    if key in _BELONGS_IN:
        return f"unknown key {key!r}; it goes in {_BELONGS_IN[key]}"
    if key in _FIELDS:
        found = "a mapping" if isinstance(value, dict) else "empty" if value is None else _abridged(value)
        return f"{key} must be {_FIELDS[key][1]}, not {found}"
    if key[:1].isdigit():
        return f"unknown key {key!r}; inside braces, put a list of numbers in [brackets], and no comma in a number"
    if value is None and set(key) & set("()*+/"):
        return f"unknown key {key!r}; inside braces, put an expression with a comma in quotes"
    if ":" in key and value is None:
        return f"unknown key {key!r}; put a space after the colon"
    return f"unknown key {key!r}{suggestion(key, [*_FIELDS, 'sweep', 'buckets'])}"


def _abridged(value: Any) -> str:
    def plain(value: Any, levels: int) -> Any:  # reprlib prints subclasses of list and dict in full
        if isinstance(value, list):
            return [plain(item, levels - 1) for item in value[:7]] if levels else [...]
        return {...} if isinstance(value, dict) else value

    return reprlib.repr(plain(value, 2)).replace("Ellipsis", "...")
