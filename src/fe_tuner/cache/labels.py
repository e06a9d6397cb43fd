"""Reads a program's choices from its label, which is all that an entry of format 1 has of them."""

import functools
import re

from ..program import Choice

_ATTENTION = "(tile={own}x{step}, warps={row_warps}x{parts}, stages={stages}, splits={splits})"
_GRADIENT = (
    "groups={groups}, tile={chunk}x{columns}x{pixels}, warps={row_warps}x{slices}, stages={stages}, parts={parts})"
)
# As those releases worded them. Where one starts like another, the longer comes first.
_TEMPLATES = {
    "space_to_depth": "space to depth",
    "fold_width": "width folded by {factor}",
    "flatten_depth": "as a 2-D convolution",
    "sum_taps": "a matrix product for each tap",
    "merge_groups": "{count} groups merged",
    "unfold_windows": "as a matrix product with {factor} positions to a window",
    "unfold": "as a matrix product",
    "unfold_width_windows": "width unfolded with {factor} positions to a window",
    "unfold_width": "width unfolded",
    "channels_last": "channels last",
    "pad_channels": "channels padded to a multiple of {width}",
    "turn_round": "as a forward convolution",
    "exact_product": "as a convolution",
    "fold_heads": "{count} heads folded into the queries",
    "split_keys": "keys split in {splits}",
    "copy_queries": "queries copied",
    "two_products": "two matrix products, in {blocks} block(s)",
    "attention": f"attention kernel {_ATTENTION}",
    "key_gradients": f"for keys {_ATTENTION}",
    "banded": "banded matrix (tile={rows}x{columns}, warps={row_warps}x{column_warps})",
    "depthwise": "depthwise kernel (channels={channels}, strip={strip}, turns={turns})",
    "depthwise_small_blocks": "depthwise kernel (channels={channels}, strip={strip}, lanes={lanes})",
    "implicit_gemm": "implicit GEMM (tile={rows}x{columns}x{depth}, warps={row_warps}x{column_warps}x{split}, "
    "groups={groups}, stages={stages})",
    "warpgroup_gemm": "warpgroup GEMM (tile={rows}x{columns}x{depth}, warps={warps}, teams={teams}, stages={stages})",
    "norm": "norm kernel (width={width}, threads={threads}, parts={parts})",
    "weight_gradient_x": f"weight gradient kernel (taps on x, {_GRADIENT}",
    "weight_gradient_dy": f"weight gradient kernel (taps on dy, {_GRADIENT}",
}
_MERGED_INTO = {"depthwise_small_blocks": "depthwise"}  # so that their recipes find today's nearest tiling


@functools.cache
def _pattern(template: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\\{(\w+)\\}", r"(?P<\1>\\d+)", re.escape(template)) + "(?:, |$)")


@functools.lru_cache(maxsize=1024)
def choices_of(label: str) -> tuple[Choice, ...]:
    """What is not known, from a source of the user's own, becomes one choice with no parameters."""
    for kind, template in _TEMPLATES.items():
        if label.startswith(template.partition("{")[0]) and (found := _pattern(template).match(label)):
            parameters = {name: int(value) for name, value in found.groupdict().items()}
            return Choice.of(_MERGED_INTO.get(kind, kind), template, **parameters), *choices_of(label[found.end() :])
    return (Choice(label, (), label),) if label else ()
