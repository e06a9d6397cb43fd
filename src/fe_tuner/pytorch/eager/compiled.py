"""Routes the calls of a model that is being compiled. Imported late, since Dynamo loads slowly."""

from typing import Any

import torch

from .. import lowering, private
from ..aten import FUNCTIONS
from .interception import current
from .router import Router

lowering.register()

# After a graph break, Dynamo compiles every function that Python calls. These files must be left out.
_NOT_COMPILED = ("choose", "switches", "eager.interception", "eager.router", "eager.signatures", "record.recorder")
if _dynamo := private.dynamo():
    for _name in _NOT_COMPILED:
        _dynamo.skip_module(f"fe_tuner.pytorch.{_name}")


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call(router: str | None, name: str, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Hand a call to the running recorder, or else to the router of this name, or with None to the running router.

    Dynamo does not trace into it, so it runs later, when strides and dtypes are final.
    """
    owner: Any = current.handler
    if not hasattr(owner, "compile"):  # only a recorder's handler has that
        owner = getattr(owner, "router", None) if router is None else Router.by_name.get(router)
    return owner.compile(FUNCTIONS[name], args, kwargs) if owner else FUNCTIONS[name].original(*args, **kwargs)
