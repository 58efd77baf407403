"""Converts PyTorch's tensors to arrays and back, for object graphs and for reductions.

PyTorch's own pickles give each tensor a copy of its whole storage, and leave out its gradient and
its hooks. PyTorch is imported only to load a value that holds a tensor.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from phoenix._codec.array_views import Array, Region, View, array_at
from phoenix._codec.subclasses import pickles_itself
from phoenix._tags import stored_as
from phoenix.errors import UsageError

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_ordinary(tensor: Any) -> bool:
    """Whether a tensor is just its elements in this process's memory, as a NumPy array is."""
    torch, cls = sys.modules["torch"], type(tensor)
    base = torch.nn.Parameter if issubclass(cls, torch.nn.Parameter) else torch.Tensor
    return (
        not pickles_itself(cls, base)
        and cls.__torch_dispatch__ is base.__torch_dispatch__
        and tensor.device.type == "cpu"
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.numel() > 0
    )


def to_array(tensor: Any) -> Array:
    """Return a tensor's values for NumPy to reduce. A bfloat16, which NumPy lacks, is widened."""
    if tensor.dtype == sys.modules["torch"].bfloat16:
        tensor = tensor.float()
    array: Array = tensor.numpy(force=True)
    return array


def from_array(array: Array, like: Any) -> Any:
    """Undo `to_array`, for a result that was computed from the tensor `like`.

    The result is in PyTorch's own memory, so its alignment does not depend on how it arrived.
    """
    torch = sys.modules["torch"]
    dtype = like.dtype if like.dtype == torch.bfloat16 else None
    return torch.tensor(array, dtype=dtype, device=like.device)


def memory_of(tensor: Any) -> Array:
    """Return an array on a tensor's memory. `tensor.numpy()` would refuse some dtypes."""
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    return array_at(tensor.data_ptr(), tensor.shape, strides, size, tensor.untyped_storage())


def content_of(tensor: Any) -> tuple[Any, ...]:
    """Return plain values that are equal for equal tensors, however those lie in memory."""
    if tensor.is_nested:
        return tuple(map(content_of, tensor.unbind()))
    if tensor.is_meta or not tensor.numel():
        return str(tensor.dtype), tuple(tensor.shape)
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    elements = memory_of(dense.cpu().resolve_conj().resolve_neg())
    return str(tensor.dtype), tuple(tensor.shape), elements.ravel().view("u1")


def reduce_tensor(tensor: Any, build: Callable[..., Any], index: int, is_state: bool) -> Any:
    """Say how to pickle an ordinary tensor. `build(index, *rest)` must call `tensor_on`."""
    state = {name: hooks for name in _HOOKS if (hooks := getattr(tensor, name, None))}
    if tensor.is_leaf and tensor.grad is not None:
        state["grad"] = tensor.grad
    has_history = is_state and not tensor.is_leaf
    arguments = index, type(tensor), tensor.dtype, tensor.requires_grad, has_history
    return build, arguments, (state | vars(tensor)) or None, None, None, _set_attributes


def reduce_optimizer(value: Any) -> Any:
    """Say how to pickle an optimizer with all its attributes, or return NotImplemented."""
    base = getattr(sys.modules.get("torch.optim"), "Optimizer", None)
    if base is None or not isinstance(value, base):
        return NotImplemented
    if type(value).__getstate__ is not base.__getstate__:
        return NotImplemented
    # A scheduler wraps `step`, through a weak reference, only to warn of calls in the wrong order.
    state = dict(vars(value))
    if any(hasattr(state.get("step"), mark) for mark in ("_wrapped_by_lr_sched", "_with_counter")):
        del state["step"]
    return object.__new__, (type(value),), state


def storage_for(region: Region) -> Any:
    """Copy a region into PyTorch's own memory, and return a tensor of its bytes there."""
    import torch

    with torch.inference_mode(False):
        room = torch.empty(region.misalignment + len(region.data), dtype=torch.uint8, device="cpu")
        return room[region.misalignment :].copy_(torch.from_numpy(region.data))


def over(data: Array) -> Any:
    """Return a tensor like that of `storage_for`, but on the memory of an array of bytes."""
    import torch

    with torch.inference_mode(False):
        return torch.from_numpy(data)


def tensor_on(
    data: Any, view: View, cls: type, dtype: Any, requires_grad: bool, has_history: bool
) -> Any:
    """Make a tensor on `data`, which is a result of `storage_for`."""
    import torch

    with torch.inference_mode(False):  # this also turns gradients on
        tensor = torch.empty(0, dtype=dtype, device="cpu")
        size = tensor.element_size()
        offset = (data.storage_offset() + view.offset) // size
        strides = [stride // size for stride in view.strides]
        tensor.set_(data.untyped_storage(), offset, view.shape, strides)
        if not issubclass(cls, torch.Tensor):
            cls = torch.Tensor  # `load_checkpoint` has given a stand-in for a missing subclass
        if has_history:
            tensor = _lost_history().apply(torch.zeros((), requires_grad=True), [tensor])
            return tensor if cls is torch.Tensor else tensor.as_subclass(cls)
        return torch.Tensor._make_subclass(cls, tensor, requires_grad)


@stored_as("phoenix.codec.graph:set_tensor_attributes")
def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(tensor, name, value)


@cache
def _lost_history() -> Any:
    """Return an autograd function that stands for the history of a tensor, which cannot be saved.

    Without it, a later `backward` would stop at the tensor and give wrong gradients in silence.
    """
    import torch

    class LostHistory(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, anchor: Any, tensors: list[Any]) -> Any:
            return tensors[0]

        @staticmethod
        def backward(context: Any, *gradients: Any) -> Any:
            raise UsageError(
                "backward() reached a tensor that was computed before its rank moved or was "
                "restored, and autograd's history cannot be saved; call backward() in the step "
                "that computes the tensor, and keep only tensor.detach()"
            )

    return LostHistory
