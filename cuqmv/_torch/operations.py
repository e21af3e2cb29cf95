"""The operations for the packed modules, which torch.compile traces as it does a user's calls."""

from cuqmv._interop.dynamo import eager
from cuqmv._ops import experts, rows
from cuqmv._ops import linear as products
from cuqmv._torch import traced

linear = eager(products.linear, traced.call)
glu = eager(products.glu, traced.call)
gather_linear = eager(experts.gather_linear, traced.call)
moe = eager(experts.moe, traced.call)
take = eager(rows.take, traced.call)
