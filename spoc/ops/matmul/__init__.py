"""The matrix product."""

from spoc.ops.matmul.call import matmul

__all__ = ["matmul"]
