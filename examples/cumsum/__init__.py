"""A whole operation. Copy this folder into spoc/ops/, and `spoc.ops.cumsum` and `spoc tune cumsum` work."""

import math

from attrs import frozen

from spoc.compiler.plan import Slot
from spoc.ops.core.calling import Call
from spoc.ops.core.case import ANY_RANK, Candidate, Case, Definition, Example, ceil_div, repeated
from spoc.ops.core.plan_builder import Traits, source_beside


class ThreadPerRow:
    def candidates(self, case, target):
        for threads in target.blocks_up_to([32, 64, 128]):
            yield Candidate(cost=threads, params={"THREADS": threads})

    def launch(self, builder, case, params):
        builder.launch(
            source_beside(__file__, "cumsum.cl"),
            "cumsum",
            params,
            (Slot(0), Slot(1), case.rows, case.width),
            grid=ceil_div(case.rows, params["THREADS"]),
            block=params["THREADS"],
            traits=Traits(use_shared_memory=False, unroll_factor=1, vector_width=1),
        )


@frozen(kw_only=True)
class Cumsum(Case):
    operation = "cumsum"
    rows: int
    width: int

    @property
    def label(self):
        return f"{self.rows} × {self.width} {self.dtype}"

    @property
    def shapes(self):
        return ((self.rows, self.width),) * 2

    @property
    def flops(self):
        return self.rows * self.width

    def variants(self, target):
        return {"thread_per_row": ThreadPerRow()}

    def example(self, rng):
        x, shape = self.random(rng, (min(self.rows, 61), self.width)), self.shapes[0]
        expected = repeated(x.cumsum(axis=1), shape, self.real)
        return Example((repeated(x, shape, self.dtype),), expected, self.tolerance(atol=1e-6 * self.width))


def case_for(shape, dtype):
    return Cumsum(rows=math.prod(shape[:-1]), width=math.prod(shape[-1:]), dtype=dtype)


def cumsum(x, *, out=None, stream=None, tuner=None, tune=False):
    with Call("cumsum", {"x": x}, out, stream, tuner, tune) as call:
        (x,) = call.operands
        call.run(case_for(x.shape, call.dtype), call.output(x.shape), x)
    return call.result


DEFINITION = Definition(
    name="cumsum",
    function=cumsum,
    input_shape="(..., width)",
    ranks=ANY_RANK,
    usual_shape=(512, 512),
    case_for=case_for,
)
