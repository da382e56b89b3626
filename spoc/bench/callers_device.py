"""Which device a caller means who names none, or names it as PyTorch would."""

import numbers
import sys
from typing import Any

from spoc import options
from spoc.device import Device
from spoc.discovery import get_device
from spoc.protocol import Backend


def callers_device(device: Any = None) -> Device:
    if isinstance(device, Device):
        return device
    if isinstance(device, numbers.Integral) and not isinstance(device, bool):
        return get_device(f"{Backend.CUDA}:{device}")
    if hasattr(device, "type") and hasattr(device, "index"):  # a torch.device
        device = str(device)
    if device == Backend.CUDA or (device is None and not options.requested_device()):
        index = _current_cuda_index()
        if index is not None:
            return get_device(f"{Backend.CUDA}:{index}")
    return get_device(device)


def _current_cuda_index() -> int | None:
    torch = sys.modules.get("torch.cuda")
    cupy = sys.modules.get("cupy.cuda")
    if torch is not None and torch.is_initialized():
        return int(torch.current_device())
    if cupy is not None and cupy.is_available():
        return int(cupy.get_device_id())
    return None
