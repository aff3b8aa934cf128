"""Pretend GPUs, for finding device faults and counting waits on a machine that has no GPU.

    with PretendGPUs(2) as gpus:
        x = torch.ones(3, device="cuda:1")    # computed on the CPU, but x.device is cuda:1
        x + torch.ones(3)                     # raises, as it does with CUDA
        x.sum().item()                        # counted in gpus.fetches

A program hands work to a GPU and runs ahead of it. It has to wait at a fetch, which reads a value
back, and at a blocking upload, which is how a CPU tensor is copied there unless it says otherwise.

Every call of a torch function passes through `PretendGPUs`, which notes each tensor's pretend
device on its storage. The kernels, their rounding and their memory remain the CPU's, and the calls
that autograd makes in a backward pass are not seen.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
MEMORY = 80 * 10**9  # the bytes that each pretend GPU says are free
# fmt: off
# These give Python a value, or give a tensor whose size depends on values.
FETCHING = {
    "item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "__repr__",
    "__format__", "is_nonzero", "equal", "allclose", "nonzero", "argwhere", "masked_select",
    "unique", "unique_consecutive", "bincount",
}
# These use only the shape or the type of their other tensors, which may therefore lie anywhere.
UNCHECKED = {"expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type", "_parse_to"}
# fmt: on
FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


def device_of(tensor: Tensor) -> torch.device:
    return getattr(tensor.untyped_storage(), "pretend_device", CPU)


def placed(result: Any, device: torch.device) -> Any:
    """Note that the tensors in `result` lie on this device."""
    if device != CPU:
        for tensor in tensors_in(result):
            tensor.untyped_storage().pretend_device = device  # type: ignore[attr-defined]
    return result


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            if isinstance(part, Tensor | list | tuple):
                yield from tensors_in(part)


def in_full(device: Any) -> torch.device:
    """The device, with its number if it is a GPU."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def mismatch(name: str, *devices: torch.device) -> RuntimeError:
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{' and '.join(map(str, devices))}, in `{name}`."
    )


def calling_line() -> str:
    """The file and line that called torch."""
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").partition(".")[0] in (__name__, "torch"):
        frame = frame.f_back
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"


class PretendGPUs(TorchFunctionMode):
    """While it is active, the machine seems to have `count` CUDA devices. `fetches` and `uploads`
    count the waits by the line of code that causes them."""

    def __init__(self, count: int = 1, capability: tuple[int, int] = (8, 0)) -> None:
        super().__init__()
        self.count = count
        self.capability = capability  # an A100's, by default
        self.fetches: Counter[str] = Counter()
        self.uploads: Counter[str] = Counter()
        self.patches = ExitStack()

    def __enter__(self) -> PretendGPUs:
        answers = {
            "device_count": self.count,
            "current_device": 0,
            "mem_get_info": (MEMORY, MEMORY),
            "memory_reserved": 0,
            "memory_allocated": 0,
            "max_memory_reserved": 0,
            "reset_peak_memory_stats": None,
            "get_device_name": "a pretend GPU",
            "get_device_capability": self.capability,
            "empty_cache": None,
            "set_device": None,
            "synchronize": None,
            "is_current_stream_capturing": False,
            "device": nullcontext(),
        }
        for name, answer in answers.items():
            replacement = mock.patch.object(torch.cuda, name, lambda *_, a=answer, **__: a)
            self.patches.enter_context(replacement)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self.patches.close()
        super().__exit__(*error)

    def fetch(self) -> None:
        self.fetches[calling_line()] += 1

    def transfer(self, source: torch.device, target: torch.device, blocking: bool = True) -> None:
        if target.type == "cuda" and target.index >= self.count:
            raise RuntimeError(f"CUDA error: invalid device ordinal {target.index}")
        if source != CPU and target == CPU:
            if not blocking:
                raise RuntimeError("After a non-blocking fetch, the values may not have arrived.")
            self.fetch()
        elif source == CPU and target != CPU and blocking:
            self.uploads[calling_line()] += 1

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name == "__get__":
            return self.attribute(func, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.move(name, *args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            return self.index(func, *args)
        if name in ("grad", "register_hook"):
            return self.differentiate(func, args, kwargs)
        if name == "pin_memory":
            return args[0]
        if name == "copy_":
            blocking = not (kwargs.get("non_blocking") or any(args[2:]))
            self.transfer(device_of(args[1]), device_of(args[0]), blocking)
            return func(*args, **kwargs)
        if name == "__set__" or name in UNCHECKED:
            return func(*args, **kwargs)
        return self.compute(func, args, kwargs)

    def attribute(self, getter: Any, tensor: Tensor) -> Any:
        name = getattr(getter.__self__, "__name__", "")
        if name in ("shape", "dtype", "ndim") or (device := device_of(tensor)) == CPU:
            return getter(tensor)
        answers = {"device": device, "is_cuda": True, "is_cpu": False}
        return answers[name] if name in answers else placed(getter(tensor), device)

    def move(self, name: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        source, copy = device_of(tensor), kwargs.pop("copy", False)
        if name in ("cpu", "cuda"):
            args = args or (kwargs.pop("device", name),)
        target, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            target = device_of(args[0])
        target = source if target is None else in_full(target)
        if target.type == "meta":
            return tensor.to(target, dtype)
        if tensor.numel():
            self.transfer(source, target, not non_blocking)
        return placed(tensor.to(dtype or tensor.dtype, copy=copy or source != target), target)

    def index(self, func: Any, tensor: Tensor, index: Any, *assigned: Any) -> Any:
        """An index may lie on the CPU, and is then uploaded; or else where the tensor lies."""
        device, gathers = device_of(tensor), False
        for part in index if isinstance(index, tuple) else [index]:
            if isinstance(part, slice):
                for bound in tensors_in([part.start, part.stop]):
                    self.transfer(device_of(bound), CPU)
            elif isinstance(part, Tensor) and not part.ndim and part.dtype != torch.bool:
                self.transfer(device_of(part), CPU)  # it is read as a number
            elif isinstance(part, Tensor) and device_of(part) != CPU:
                gathers = True
                if device_of(part) != device:
                    raise RuntimeError(
                        "indices should be either on cpu or on the same device as the indexed "
                        f"tensor ({device}), but they are on {device_of(part)}"
                    )
                fills = assigned and not getattr(assigned[0], "ndim", 0) and part is index
                if part.dtype == torch.bool and not fills:
                    self.fetch()  # to learn how many entries are true
            elif hasattr(part, "__len__"):
                gathers = True
                self.transfer(CPU, device)
        for value in tensors_in(assigned):
            if gathers and value.ndim and device_of(value) != device:
                raise mismatch("index_put", device, device_of(value))
            if value.ndim or device_of(value) != CPU:
                self.transfer(device_of(value), device)
        return placed(func(tensor, index, *assigned), device)

    def differentiate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A gradient lies where its tensor does."""
        if func.__name__ == "grad":
            pairs = zip(func(*args, **kwargs), args[1], strict=True)
            return tuple(placed(gradient, device_of(tensor)) for gradient, tensor in pairs)
        device, hook = device_of(args[0]), args[1]

        def watched(gradient: Tensor) -> Any:
            gradient = placed(gradient.clone(), device)  # autograd may use it on other devices too
            TorchFunctionMode.__enter__(self)  # a mode is off during the call that it handles
            try:
                return hook(gradient)
            finally:
                TorchFunctionMode.__exit__(self, None, None, None)

        return func(args[0], watched)

    def compute(self, func: Callable, args: Any, kwargs: dict[str, Any]) -> Any:
        name, tensors = func.__name__, [*tensors_in([*args, *kwargs.values()])]
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if kwargs.get("device") is not None or name in FROM_DATA:
            return self.create(func, args, kwargs, tensors)
        devices = [device_of(tensor) for tensor in tensors]
        device = next((device for device in devices if device != CPU), CPU)
        if device == CPU:
            return func(*args, **kwargs)
        for tensor, other in zip(tensors, devices, strict=True):
            # A CPU tensor without dimensions counts as a number, unless it is written to.
            written = tensor is tensors[0] and name.endswith("_") and not name.endswith("__")
            number = other == CPU and not tensor.ndim and name not in ("stack", "cat")
            if other != device and (written or not number):
                raise mismatch(name, device, other)
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {device} device type tensor to numpy.")
        unsized = name == "repeat_interleave" and len(tensors) > 1 and "output_size" not in kwargs
        if name in FETCHING or unsized or (name == "where" and len(args) + len(kwargs) == 1):
            self.fetch()
        if name == "mm" and "out_dtype" in kwargs:  # only CUDA has this form
            if args[0].dtype == torch.bfloat16 and self.capability < (8, 0):
                raise RuntimeError("bfloat16 into float32 needs compute capability 8.0.")
            return placed(func(*(factor.to(kwargs["out_dtype"]) for factor in args)), device)
        return placed(func(*args, **kwargs), device)

    def create(
        self, func: Callable, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        """A function that is told a device, or that makes a tensor from Python's numbers."""
        name, asked = func.__name__, kwargs.get("device")
        first = args[0] if args and isinstance(args[0], Tensor) else None
        default = CPU if first is None else device_of(first)
        device = default if asked is None else in_full(asked)
        if device.type == "meta":
            return func(*args, **kwargs)
        result = func(*args, **(kwargs if asked is None else {**kwargs, "device": CPU}))
        if name not in FROM_DATA:
            self.transfer(device, device)  # to check that there is such a device
        elif args and isinstance(data := args[name == "new_tensor"], Tensor):
            self.transfer(device_of(data), device)
            result = result if device_of(data) == device else result.clone()
        else:
            for entry in tensors[name == "new_tensor" :]:  # tensors in a list are read one by one
                self.transfer(device_of(entry), CPU)
            self.transfer(CPU, device, blocking=result.numel() > 0)
        return placed(result, device)
