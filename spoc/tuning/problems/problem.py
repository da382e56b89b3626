"""`Problem`: what a user asks to have tuned."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from spoc import checks
from spoc.checking.tolerance import Tolerance
from spoc.compiler.source import Source, SourceLike
from spoc.errors import ArgumentError, ArgumentTypeError
from spoc.files import PathLike
from spoc.tuning.problems.compile_options import check_options_in
from spoc.tuning.problems.function import UserFunction
from spoc.tuning.problems.kernel import Size, UserKernel
from spoc.tuning.problems.spec import ProblemSpec, Tunable
from spoc.tuning.records import Params
from spoc.tuning.space import Constraint, Space, checked_default


class Problem:
    """A kernel, its arguments, and the parameters to choose. docs/tuning.md describes each argument.

    With `build=` and `key=` in place of a source, it tunes any function: `build(params)` returns it.
    """

    def __init__(
        self,
        source: SourceLike | Source | None = None,
        name: str | None = None,
        args: Sequence[Any] = (),
        params: Mapping[str, Iterable[Any]] | None = None,
        constraints: Constraint | Iterable[Constraint] = (),
        grid: Size | None = None,
        block: Size | None = None,
        expected: Any = None,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        outputs: Iterable[int] = (),
        default: Params | None = None,
        shared_bytes: Size = 0,
        defines: Mapping[str, Any] | Callable[[Any], Mapping[str, Any]] | None = None,
        include_dirs: Sequence[PathLike] = (),
        objective: Callable[..., float] | None = None,
        build: Callable[[dict[str, Any]], Callable[[], Any]] | None = None,
        key: Any = None,
        compiler_options: Sequence[str] | str = (),
    ) -> None:
        tolerance = Tolerance(
            *(v if v is None else checks.real_number(n, v) for n, v in (("rtol", rtol), ("atol", atol)))
        )
        tunable: Tunable
        if build is not None:
            if source is not None or len(args) or grid is not None or block is not None or compiler_options:
                raise ArgumentError(
                    "With build=, the function that it returns does the launch. Drop source, args, grid, block "
                    "and compiler_options."
                )
            space = Space(params or {}, constraints)
            tunable = UserFunction(build, name, key, expected, tolerance)
            check_options_in(space)
        elif source is None or name is None or grid is None or block is None:
            given = {"source": source, "name": name, "grid": grid, "block": block}
            missing = ", ".join(label for label, value in given.items() if value is None)
            raise ArgumentTypeError(f"A Problem needs a source, a kernel's name, grid= and block=. Missing: {missing}.")
        else:
            tunable = kernel = UserKernel(
                source, name, args, expected, tolerance, outputs, defines, include_dirs, key, compiler_options
            )
            space = Space({} if params is None else params, constraints, kernel.named_args)
            kernel.set_launch(space, grid, block, shared_bytes)
        first_candidates = [] if default is None else [checked_default(space, default)]
        if objective is not None:
            checks.function("objective", objective)
        self.space = space
        """The parameters' values and the constraints."""
        self._spec = ProblemSpec(tunable, space, first_candidates, objective)

    @property
    def default(self) -> dict[str, Any]:
        """The candidate that others must beat: `default=`, else the first valid combination."""
        return spec_of(self).default


def spec_of(problem: Problem) -> ProblemSpec:
    if not isinstance(problem, Problem):
        raise ArgumentTypeError(f"Expected a spoc.Problem, not {type(problem).__name__}.")
    return attrs.evolve(problem._spec, space=problem.space)  # a program may have replaced the space
