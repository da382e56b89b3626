"""What to tune."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from spoc import checks
from spoc.bench.measurement import Measurement
from spoc.checking.tolerance import Tolerance
from spoc.compiler.source import Source, SourceLike
from spoc.device import Device
from spoc.errors import ArgumentError, ArgumentTypeError
from spoc.files import PathLike
from spoc.tuning.messages import Workload
from spoc.tuning.problems.compile_options import check_options_in
from spoc.tuning.problems.function import UserFunction
from spoc.tuning.problems.kernel import Size, UserKernel
from spoc.tuning.records import Params, format_params
from spoc.tuning.space import Constraint, Space


class Tunable(Protocol):
    """The part of a problem that differs between a user's kernel, a function and a built-in operation."""

    name: str
    operation: str
    is_verified: bool
    is_callable: bool

    @property
    def arguments(self) -> str:
        """For people: shapes and types."""

    def family(self, device: Device) -> object:
        """JSON data that is equal where results can guide each other: the code, but not the sizes."""

    def identity(self, device: Device) -> object:
        """JSON data with all else that can change the answer."""

    def geometry(self, params: Params) -> object:
        """JSON data on how a candidate is launched, where functions decide that."""

    def candidate(self, device: Device, params: Params) -> Any: ...
    def workload(self) -> Workload: ...

    def loader(self, device: Device, params: Params, cache_dir: Path) -> Callable[[], Callable[..., Any]]:
        """A function that loads the candidate as it is now, even if its source is edited meanwhile."""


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
            space, tunable = (
                Space(params or {}, constraints),
                UserFunction(build, name, key, expected, tolerance),
            )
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
        self._set(tunable, space, [] if default is None else [_checked_default(space, default)], objective)

    @classmethod
    def _of(cls, tunable: Tunable, space: Space, first_candidates: Sequence[Params]) -> Problem:
        problem = cls.__new__(cls)
        problem._set(tunable, space, first_candidates, None)
        return problem

    def _set(self, tunable: Tunable, space: Space, first_candidates: Sequence[Params], objective: Any) -> None:
        if objective is not None:
            checks.function("objective", objective)
        self.space = space
        self._tunable, self._first_candidates, self._objective = tunable, first_candidates, objective

    @property
    def default(self) -> dict[str, Any]:
        """`default=`, else the first valid combination."""
        return dict(self._first_candidates[0]) if self._first_candidates else self.space._params_of(self.space._first)

    def _score(self, measurement: Measurement, params: Params) -> float:
        if self._objective is None:
            return measurement.median_ms
        try:
            inspect.signature(self._objective).bind(measurement)
            args: tuple[Any, ...] = (measurement,)
        except TypeError:
            args = (measurement, dict(params))
        except ValueError:  # no signature, as for operator.attrgetter
            args = (measurement,)
        score = self._objective(*args)
        if (not isinstance(score, int | float) and not hasattr(score, "__float__")) or not math.isfinite(score):
            raise ArgumentError(
                f"objective must return a finite number, and gave {score!r} for {format_params(params)}."
            )
        return float(score)


def _checked_default(space: Space, default: Params) -> dict[str, Any]:
    point = space._point_of(default) if isinstance(default, Mapping) else None
    if point is None:
        raise ArgumentError(f"default={default!r} must give each of {', '.join(space.params)} one of its values.")
    if broken := space._broken_by(point):
        raise ArgumentError(f"default={default!r} breaks the constraint {space._describe(broken)}. Choose another.")
    return space._params_of(point)
