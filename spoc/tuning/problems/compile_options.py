"""Compile options in tuning: as parameters, and in the key of a function."""

import hashlib
import warnings
from collections.abc import Callable
from typing import Any

from spoc.compiler.pass_context import PassContext
from spoc.compiler.pass_keys import PassConfigKey, checked_key, checked_value, is_meant_as_key
from spoc.errors import SpocWarning
from spoc.tuning.space import Space

# These only show what was compiled, so they cannot change a result.
_OUTPUT_ONLY_KEYS = (
    PassConfigKey.CUDA_KERNELS_OUTPUT_DIR,
    PassConfigKey.TL_ENABLE_PTXAS_VERBOSE_OUTPUT,
    PassConfigKey.TL_LAYOUT_VISUALIZATION_ENABLE,
    PassConfigKey.TL_LAYOUT_VISUALIZATION_FORMATS,
)


def check_options_in(space: Space) -> None:
    for name in space.params.keys() & PassConfigKey.__members__.keys():
        message = (
            f"The parameter {name} is only a macro. To tune the compile option, name it {PassConfigKey[name].value!r}."
        )
        warnings.warn(message, SpocWarning, stacklevel=3)
    for name in filter(is_meant_as_key, space.params):
        for value in space.params[name]:
            checked_value(checked_key(name), value)


def _digest(function: Callable[[str], str]) -> str:
    import cloudpickle

    return hashlib.sha256(cloudpickle.dumps(function)).hexdigest()


def described(context: PassContext) -> list[Any]:
    """A context's options as JSON data, for the store's key of a `build` function. Empty if nothing is set."""
    return [
        [key, [_digest(function) for function in value or ()] if key is PassConfigKey.TIR_ADD_LOWER_PASS else value]
        for key, value in context.config.items()
        if key not in _OUTPUT_ONLY_KEYS
    ]
