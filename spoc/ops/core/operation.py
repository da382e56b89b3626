"""The built-in operations' names, and what tuning one returns."""

from enum import StrEnum
from typing import Any

from attrs import frozen

from spoc.protocol import Dim3


class Operation(StrEnum):
    MATMUL = "matmul"
    CONVOLUTION = "convolution"
    SOFTMAX = "softmax"
    LAYER_NORM = "layer_norm"
    ATTENTION = "attention"
    ELEMENTWISE = "elementwise"
    REDUCTION = "reduction"
    TRANSPOSE = "transpose"


@frozen(kw_only=True)
class KernelParams:
    """How an operation's main kernel is compiled and launched."""

    operation: Operation
    block_size: Dim3
    grid_size: Dim3
    threads_per_block: int
    use_shared_memory: bool
    unroll_factor: int
    vector_width: int
    estimated_time_us: float
    """Measured, for the whole operation, with a cold cache."""
    params: dict[str, Any]
