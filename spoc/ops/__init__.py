"""Built-in operations. Each runs its stored winner if there is one, else a good default."""

from spoc.ops.matmul import matmul
from spoc.ops.operation import KernelParams, Operation

__all__ = ["KernelParams", "Operation", "matmul"]
