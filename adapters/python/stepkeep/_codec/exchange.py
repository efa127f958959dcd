"""What the compiled loops need to read torch's plain tensors."""

import sys
from functools import cache
from typing import Any, NamedTuple

from .._binding.views import DTYPES


class Exchange(NamedTuple):
    table: Any
    """DLPack's exchange table. With a torch that has none, the loops leave all to Python."""
    tensor_type: Any
    parameter_type: Any
    dtypes: frozenset[Any]
    """Those that can be stored."""
    # The loops look these names up, and keep no objects of their own.
    dtype: str = "dtype"
    is_neg: str = "is_neg"
    requires_grad: str = "requires_grad"
    is_leaf: str = "is_leaf"


def exchange() -> Exchange:
    return _exchange_of(sys.modules.get("torch"))


@cache
def _exchange_of(torch: Any) -> Exchange:
    if torch is None:
        return Exchange(None, None, None, frozenset())
    table = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    dtypes = frozenset(getattr(torch, name) for name in DTYPES if hasattr(torch, name))
    return Exchange(table, torch.Tensor, torch.nn.Parameter, dtypes)
