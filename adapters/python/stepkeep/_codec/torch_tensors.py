"""Describes and allocates torch's tensors."""

from collections.abc import Mapping
from typing import Any

import torch

from .._binding import abi
from .._binding.views import DTYPES, Spec, Unstorable, View, layout_of
from .accelerators import device_modules, is_available
from .arrays import is_distributed

_DTYPE_NAMES = {getattr(torch, name): name for name in DTYPES if hasattr(torch, name)}
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class TorchViews:
    """Describes the tensors of one capture or restore. Those that the library cannot address get
    a stand-in in host memory, which torch fills."""

    def __init__(self) -> None:
        self._streams: dict[int, int] = {}
        self._stand_ins: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}

    def describe(self, tensor: torch.Tensor) -> View:
        if type(tensor) not in _PLAIN_TYPES or tensor.layout != torch.strided or tensor.is_nested:
            _require_strided(tensor)
        dtype = _DTYPE_NAMES.get(tensor.dtype)
        if dtype is None:
            raise Unstorable(
                f"has the dtype {tensor.dtype}, which safetensors lacks; "
                "track it as another dtype, through view_as_real() or int_repr()"
            )
        if not (tensor.is_conj() or tensor.is_neg()):
            strides = None if tensor.is_contiguous() else tensor.stride()
            if tensor.is_cpu:
                return View(layout_of(dtype, tensor.shape, strides), tensor.data_ptr(), tensor)
            if tensor.is_cuda and _can_copy_cuda():
                index = tensor.get_device()
                layout = layout_of(dtype, tensor.shape, strides, index)
                return View(layout, tensor.data_ptr(), tensor, self.stream(index))
        stand_in = self._stand_in(tensor)
        return View(layout_of(dtype, tensor.shape), stand_in.data_ptr(), stand_in)

    @staticmethod
    def fingerprint(tensor: torch.Tensor) -> object:
        """Equal for two tensors only if `describe` says the same of both, apart from the stream."""
        if type(tensor) not in _PLAIN_TYPES:
            return None
        try:
            layout = (
                tensor.dtype,
                tensor.shape,
                tensor.stride(),
                tensor.is_conj(),
                tensor.is_neg(),
            )
            return tensor.data_ptr(), tensor.get_device(), layout
        except RuntimeError:  # Sparse or nested.
            return None

    def write_back(self) -> None:
        """Copies the stand-ins, which a restore has filled, into their tensors."""
        with torch.inference_mode():
            for tensor, stand_in in self._stand_ins.values():
                # torch refuses to write along an expanded dimension, whose elements are all one.
                part = tuple(slice(None if stride else 1) for stride in tensor.stride())
                tensor[part].copy_(stand_in[part])

    def stream_if_reachable(self, index: int) -> int | None:
        return self.stream(index) if index in self._streams or _can_copy_cuda() else None

    def stream(self, index: int) -> int:
        if index not in self._streams:
            self._streams[index] = torch.cuda.current_stream(index).cuda_stream
        return self._streams[index]

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            raise Unstorable("is on the meta device and has no values; materialise it")
        # Tied tensors share one, and so stay tied.
        where = (tensor.device, tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride())
        key = (where, tensor.dtype, tensor.is_conj(), tensor.is_neg())
        if key not in self._stand_ins:
            host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self._stand_ins[key] = (tensor.detach(), host.copy_(tensor.detach()))
        return self._stand_ins[key][1]


def _can_copy_cuda() -> bool:
    return torch.version.hip is None and bool(abi.can_copy_cuda())  # ROCm calls itself CUDA too.


def _require_strided(tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise Unstorable("is not initialised; run one batch through its lazy module first")
    if tensor.is_nested:
        raise Unstorable("is nested; track its parts, or pad it")
    if tensor.layout != torch.strided:
        raise Unstorable(f"has the layout {tensor.layout}; keep it in a dict, and track that")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Unstorable(
            f"is a {type(tensor).__name__}, which has no plain memory of its own; "
            "track the plain tensors inside it"
        )


def spec(tensor: torch.Tensor) -> Spec:
    return Spec(_DTYPE_NAMES.get(tensor.dtype) or str(tensor.dtype), tuple(tensor.shape))


def allocate(
    saved: Spec, device: torch.device | str, like: Any, reference: Mapping[str, Any]
) -> torch.Tensor:
    """A new tensor for a restore to fill. If `like` has its shape, it gets the same strides, which
    fused kernels require of an optimizer's state. Beside a DTensor, all but plain scalars are
    DTensors. `reference` is what the Encoder recorded of the saved one."""
    dtype = getattr(torch, saved.dtype, None)
    if dtype is None:
        raise Unstorable(f"has the dtype {saved.dtype}, which needs a newer torch")
    if like is None:
        return torch.empty(saved.shape, dtype=dtype, device=device)
    local = like._local_tensor if is_distributed(like) else like
    is_plain = not hasattr(type(local), "__tensor_flatten__")
    if like.shape == saved.shape and (is_plain or "wrapped" in reference):
        return torch.empty_like(like, dtype=dtype, device=device)
    if is_distributed(like) and (saved.shape or "sharded" in reference):
        from . import shards

        return shards.allocate(saved.shape, dtype, like, reference.get("sharded", ()))
    return torch.empty(saved.shape, dtype=dtype, device=device)


def device_like(saved_type: str) -> str:
    """Where a tensor goes that was saved from a device of that type: to one of its kind, or else
    to this machine's accelerator, if it has one."""
    modules = {} if saved_type == "cpu" else device_modules(torch)
    kinds = sorted(modules, key=lambda kind: kind != saved_type)
    return next((kind for kind in kinds if is_available(modules[kind])), "cpu")
