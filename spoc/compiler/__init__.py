"""From source to a `Kernel` that checks its arguments."""

from spoc.compiler.build import compile_kernel
from spoc.compiler.kernel import Kernel

__all__ = ["Kernel", "compile_kernel"]
