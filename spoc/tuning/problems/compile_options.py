"""Compile options in tuning: as parameters, and on their way to a worker."""

import hashlib
import warnings
from collections.abc import Callable
from typing import Any

from attrs import frozen

from spoc.compiler.pass_context import PassContext
from spoc.compiler.pass_keys import PassConfigKey, checked_key, checked_value, is_meant_as_key
from spoc.errors import SpocWarning
from spoc.tuning.records import Params
from spoc.tuning.space import Space

# These only show what was compiled.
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


def context_for(params: Params, around: PassContext | None = None) -> PassContext:
    """The current context, with the options that a candidate sets."""
    context = PassContext.current() if around is None else around
    changes = {name: value for name, value in params.items() if is_meant_as_key(name)}
    return context._with(changes) if changes else context


def _digest(function: Callable[[str], str]) -> str:
    import cloudpickle

    return hashlib.sha256(cloudpickle.dumps(function)).hexdigest()


def described(context: PassContext) -> list[Any]:
    """As JSON, for the key of a function that may compile anything. It is empty if nothing is set."""
    return [
        [key, [_digest(function) for function in value or ()] if key is PassConfigKey.TIR_ADD_LOWER_PASS else value]
        for key, value in context.config.items()
        if key not in _OUTPUT_ONLY_KEYS
    ]


@frozen
class InContext:
    """A `build` function that sees its caller's context, in any process. So does the function that it returns."""

    build: Callable[[dict[str, Any]], Any]
    context: PassContext

    def __call__(self, params: dict[str, Any]) -> Any:
        with context_for(params, self.context) as context:
            built = self.build(params)
        if not context.config or not callable(built):
            return built

        def run(*args: Any, **options: Any) -> Any:
            with context:
                return built(*args, **options)

        return run
