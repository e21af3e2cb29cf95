"""Applying the fusions that a trial run of a model has found."""

from collections.abc import Callable
from typing import Any

import torch

from cuqmv._torch import gated, groups, norms, residuals
from cuqmv._torch.classes import unmix
from cuqmv._torch.layers import Linear
from cuqmv._torch.trial import Trial


def fuse(model: torch.nn.Module, run: Callable[[], Any]) -> None:
    """`run` calls the model. If that fails, the model is left unfused."""
    _unfuse(model)
    with torch.no_grad():
        trial = Trial(model, run)
    for layers in _find_groups(model, trial.links):
        if len(layers) > 1:
            groups.Group(layers)
    for mlp, shape in trial.gated_mlps():
        gated.fuse_gate(mlp, shape)
    for norm, formula, reader in trial.rms_norms():
        norms.fuse_norm(norm, formula, reader)
    # Once the norms need no kernel, the residual sums are all that stands between the products.
    if any(isinstance(module, Linear) and module._follows_norm for module in model.modules()):
        residuals.install()


def _find_groups(model: torch.nn.Module, links: dict[Linear, Any]) -> list[list[Linear]]:
    """Layers that read one tensor form a group if they are siblings, or run one after the other.

    Every layer of a decoder reads the encoder's output. As one group, they would hold all their
    results in memory at once.
    """
    parents = {child: module for module in model.modules() for child in module.children()}
    by_last_layer: dict[Linear, list[Linear]] = {}
    previous = None
    for layer, link in links.items():
        joins = link is not None and (link is previous or parents[link] is parents[layer])
        by_last_layer[layer] = [*(by_last_layer.pop(link) if joins else ()), layer]
        previous = layer
    return list(by_last_layer.values())


def _unfuse(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Linear):
            module._group, module._follows_norm = None, False
        elif isinstance(module, gated.Gated | norms.Norm):
            unmix(module)
            for name in "_gated", "_formula", "_feeds_product":
                module.__dict__.pop(name, None)
