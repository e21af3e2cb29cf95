"""The operations as users call them: eagerly, inside torch.compile, or as the operator `@`."""

from typing import Any

from cuqmv._interop.dynamo import eager
from cuqmv._ops import attention as attending
from cuqmv._ops import experts, routing, rows
from cuqmv._ops import linear as products
from cuqmv._weights.weight import OPERATORS


def _trace(name: str, arguments: Any, options: Any) -> Any:
    from cuqmv._torch import traced  # Only torch.compile gets here, so torch is already imported.

    return traced.call(name, arguments, options)


linear = eager(products.linear, _trace)
glu = eager(products.glu, _trace)
gather_linear = eager(experts.gather_linear, _trace)
moe = eager(experts.moe, _trace)
route = eager(routing.route, _trace)
attention = eager(attending.attention, _trace)
take = eager(rows.take, _trace)
dequantize = eager(rows.dequantize, _trace)

OPERATORS.update({"x @ w.T": linear, "w @ v": eager(products.matmul, _trace)})
