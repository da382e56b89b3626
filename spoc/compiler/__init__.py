"""From source to a `Kernel` that checks its arguments."""

from spoc.compiler.build import compile_kernel
from spoc.compiler.kernel import Kernel
from spoc.compiler.pass_context import PassContext
from spoc.compiler.pass_keys import PassConfigKey
from spoc.compiler.resources import Resources

__all__ = ["Kernel", "PassConfigKey", "PassContext", "Resources", "compile_kernel"]
