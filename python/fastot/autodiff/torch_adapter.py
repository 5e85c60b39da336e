"""Runs operations on PyTorch's tensors."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fastot.arrays import Origin, as_floats, borrow, export, is_tracked, to_host
from fastot.autodiff.operation import Operation, gradient_of, only_kept
from fastot.gpu import Gpu

LIBRARY = "torch"


def as_arrays(**values: Any) -> list[Any]:
    devices = {
        name: value.device for name, value in values.items() if isinstance(value, torch.Tensor)
    }
    owner, device = next(iter(devices.items()))
    arrays = []
    for name, value in values.items():
        if name not in devices:
            value = (
                None
                if value is None
                else torch.tensor(np.array(to_host(as_floats(name, value))), device=device)
            )
        elif devices[name] != device:
            raise ValueError(
                f"{owner} is on {device} and {name} is on {devices[name]}: move them to one device"
            )
        elif value.is_complex():
            raise TypeError(f"{name} holds complex data: convert it to real numbers")
        elif value.dtype is not torch.float32 and value.dtype is not torch.float64:
            value = value.float() if value.is_floating_point() else value.double()
        arrays.append(value)
    return arrays


def is_concrete(*arrays: Any) -> bool:
    return not any(is_tracked(array.detach()) for array in arrays)


def versions(arrays: Sequence[Any]) -> object:
    if torch.compiler.is_compiling():
        return None
    return [a._version for a in arrays if a is not None and not a.is_inference()]


def constant(array: Any) -> Any:
    return array.detach()


def widest(array: Any) -> Any:
    return array.double()


def concatenate(arrays: Sequence[Any]) -> Any:
    return torch.cat(list(arrays))


def apply(operation: Operation, *arrays: Any) -> Sequence[Any]:
    # The compiler must not look inside, where it would take NumPy's calls for its own.
    run = torch.compiler.disable(_apply) if torch.compiler.is_compiling() else _apply
    outputs: Sequence[Any] = run(operation, arrays)
    return outputs


def _apply(operation: Operation, arrays: Sequence[Any]) -> Any:
    if torch._C._are_functorch_transforms_active():
        return _Transformable.apply(operation, *arrays)
    if any(is_tracked(array) for array in arrays if array is not None):
        return _Function.apply(operation, *arrays)
    return _run(operation, arrays)


def _run(operation: Operation, arrays: Sequence[Any]) -> tuple[Any, ...]:
    origin = Origin("torch", arrays[0].device.index if arrays[0].is_cuda else None)
    with contextlib.nullcontext() if origin.gpu is None else Gpu(origin.gpu, "torch").scope():
        outputs = operation.forward([None if a is None else borrow(a, origin) for a in arrays])
        return tuple(export(a, origin) for a in outputs)


def _remember(ctx: Any, arguments: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
    ctx.operation, ctx.output_ndims = arguments[0], [output.ndim for output in outputs]
    ctx.save_for_backward(*arguments[1:], *only_kept(ctx.operation, outputs))
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(outputs[k] for k in ctx.operation.constants))


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(*arguments: Any) -> tuple[Any, ...]:
        outputs = _run(arguments[1], arguments[2:])
        _remember(arguments[0], arguments[1:], outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * (1 + len(needed))
        gradient = gradient_of(ctx.operation, saved[: len(needed)], ctx.output_ndims, needed)
        found = iter(_apply(gradient, (*saved, *cotangents)))
        return None, *(next(found) if wanted else None for wanted in needed)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError("fastot has no forward-mode derivatives: use backward or jacrev")


class _Transformable(_Function):
    """The form that torch.func needs, whose every call PyTorch inspects at some length."""

    @staticmethod
    def forward(*arguments: Any) -> tuple[Any, ...]:
        return _run(arguments[0], arguments[1:])

    setup_context = staticmethod(_remember)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], operation: Operation, *arrays: Any) -> Any:
        stacks = [
            a
            if a is None
            else a.expand(info.batch_size, *a.shape)
            if axis is None
            else a.movedim(axis, 0)
            for a, axis in zip(arrays, axes[1:], strict=True)
        ]
        if not operation.takes_batches:
            each = [
                _apply(operation, [s if s is None else s[k] for s in stacks])
                for k in range(info.batch_size)
            ]
            return tuple(map(torch.stack, zip(*each, strict=True))), 0
        return _apply(operation, stacks), 0
