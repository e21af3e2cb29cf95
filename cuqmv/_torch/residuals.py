"""A rule for Inductor: a product whose result is only added to a tensor takes that as `residual`.

A decoder's products then follow one another with no other kernel between them. The rule moves the
product down to the sum. That is safe because Inductor applies it to a graph in which torch's own
operators change nothing in place, and because the product is never moved past any other operator.
"""

import operator
from functools import cache
from typing import Any

import torch

from cuqmv._torch import tracing


@cache
def install() -> None:
    """Importing Inductor takes seconds, so only a model that needs the rule causes it."""
    from torch._inductor import pattern_matcher as matcher
    from torch._inductor.fx_passes.post_grad import pass_patterns

    matcher.register_graph_pattern(
        matcher.CallFunction(torch.ops.aten.add.Tensor, matcher.Arg(), matcher.Arg()),
        extra_check=lambda match: _find(match) is not None,
        pass_dict=pass_patterns[1],
    )(_fold)


def _place(argument: str) -> int:
    return [own.name for own in torch.ops.cuqmv._product.default._schema.arguments].index(argument)


def _find(match: Any) -> tuple[Any, Any] | None:
    """The product and its residual, if the matched sum can be folded into a product."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    add = match.output_node()
    if add.kwargs or not all(isinstance(term, torch.fx.Node) for term in add.args):
        return None
    for y, other in add.args, add.args[::-1]:
        if y is other or y.target is not operator.getitem or len(y.users) > 1:
            continue
        product, value, residual = y.args[0], y.meta["val"], other.meta["val"]
        if (
            product.target is torch.ops.cuqmv._product.default
            and len(product.meta["val"]) == len(product.users) == 1
            and not product.args[_place("gated")]
            and product.args[_place("residual")] is None
            and isinstance(residual, torch.Tensor)
            and (residual.dtype, residual.device) == (value.dtype, value.device)
            and statically_known_true(sym_eq(residual.shape, value.shape))
            and statically_known_true(sym_eq(residual.stride(), value.stride()))
            and not tracing.has_opaque_call(product, add)
        ):
            return product, other
    return None


def _fold(match: Any, *_: Any) -> None:
    product, residual = _find(match) or (None, None)
    assert product
    arguments = list(product.args)
    arguments[_place("residual")] = residual
    add, graph = match.output_node(), match.graph
    with graph.inserting_before(add):
        folded = graph.call_function(product.target, tuple(arguments))
        y = graph.call_function(operator.getitem, (folded, 0))
    folded.meta["val"], y.meta["val"] = [add.meta["val"]], add.meta["val"]
    folded.meta["eager_input_vals"] = torch.fx.map_arg(
        (tuple(arguments), {}), lambda n: n.meta["val"]
    )
    add.replace_all_uses_with(y)
    for node in add, *product.users, product:
        graph.erase_node(node)
