"""Recognises arrays, and describes those of NumPy and of any other library with DLPack."""

import ctypes
import sys
from typing import Any

from .._binding import abi
from .._binding.views import Spec, Unstorable, View, layout_of, spec_of

_LEGACY_DEFAULT_STREAM = 1  # To both DLPack and CUDA.
BUFFER_DTYPES = {"d": "float64", "q": "int64", "B": "uint8"}  # Those of packed rows.

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance`, for a class of a module that the program may never have imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_distributed(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def local_part(array: Any) -> Any:
    """Of a DTensor, the tensor that holds this rank's values."""
    return _unwrapped(array._local_tensor) if is_distributed(array) else array


def has_local_parts(array: Any) -> bool:
    """Whether it is a DTensor whose values on this rank are made of several tensors."""
    return is_distributed(array) and hasattr(type(local_part(array)), "__tensor_flatten__")


def _unwrapped(tensor: Any) -> Any:
    """The plain values inside a subclass that only changes how they are used, as torchao's float8
    weights do. A number in its context might be a scale, so such a one stays as it is."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return tensor
    names, context = tensor.__tensor_flatten__()
    inner = getattr(tensor, names[0]) if len(names) == 1 else None
    if inner is None or (inner.shape, inner.dtype) != (tensor.shape, tensor.dtype):
        return tensor
    leaves = sys.modules["torch.utils._pytree"].tree_leaves(context)
    return tensor if any(type(each) in (int, float) for each in leaves) else _unwrapped(inner)


def is_parameter(value: Any) -> bool:
    return is_tensor(value) and value.requires_grad and value.is_leaf


def is_array(value: object) -> bool:
    return hasattr(type(value), "__dlpack__")


def can_be_made(array: Any) -> bool:
    """Whether a restore can make a new array of its library."""
    return is_tensor(array) or is_instance(array, "numpy", "ndarray")


def is_read_only(array: Any) -> bool:
    return is_instance(array, "numpy", "ndarray") and not array.flags.writeable


def describe(array: Any) -> View:
    if is_instance(array, "numpy", "ndarray"):
        return _describe_numpy(array)
    if type(array) is memoryview:
        layout = layout_of(BUFFER_DTYPES[array.format], (len(array),))
        return View(layout, ctypes.addressof((ctypes.c_char * 0).from_buffer(array)), array)
    # The producer orders the given stream after its own work.
    on_cuda = array.__dlpack_device__()[0] == abi.DL_CUDA
    stream = _LEGACY_DEFAULT_STREAM if on_cuda else None
    try:
        capsule = array.__dlpack__(stream=stream)
    except BufferError as error:
        raise Unstorable(f"cannot be read through DLPack ({error}); track a NumPy copy") from error
    layout = abi.DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    spec_of(layout)
    return View(layout, layout.data or 0, capsule, stream)


def _describe_numpy(array: Any) -> View:
    """NumPy's own DLPack refuses read-only arrays and bfloat16."""
    if is_instance(array, "numpy.ma", "MaskedArray"):
        raise Unstorable("is masked; track its data and its mask")
    if not array.dtype.isnative:
        raise Unstorable("is in the other byte order; convert it with astype()")
    layout = layout_of(array.dtype.name, array.shape)
    if not array.flags.c_contiguous:
        if any(stride % array.itemsize for stride in array.strides):
            raise Unstorable("has strides that fall between its elements; track a copy()")
        strides = tuple(stride // array.itemsize for stride in array.strides)
        layout = layout_of(array.dtype.name, array.shape, strides)
    return View(layout, array.ctypes.data, array)


def allocate(saved: Spec) -> Any:
    import numpy

    try:
        return numpy.empty(saved.shape, saved.dtype)
    except TypeError as error:
        raise Unstorable(f"has the dtype {saved.dtype}; import ml_dtypes first") from error
