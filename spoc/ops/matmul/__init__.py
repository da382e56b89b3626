"""The matrix product."""

from spoc.ops.core.case import Definition, Shape
from spoc.ops.core.operation import Operation
from spoc.ops.matmul.call import matmul
from spoc.ops.matmul.case import Matmul

__all__ = ["matmul"]


def _case_for(shape: Shape, dtype: str) -> Matmul:
    batch, m, n, k = (1, *shape)[-4:]
    return Matmul(m=m, n=n, k=k, dtype=dtype, batch=batch, is_a_batched=batch > 1, is_b_batched=batch > 1)


DEFINITION = Definition(
    name=Operation.MATMUL,
    function=matmul,
    input_shape="(m, n, k) or (batch, m, n, k)",
    ranks=(3, 4),
    size_names=("batch", "m", "n", "k"),
    usual_shape=(1024, 1024, 1024),
    case_for=_case_for,
)
