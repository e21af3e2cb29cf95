"""Fusing a model that has just been loaded, on a made-up input."""

import inspect
import warnings
from functools import partial
from typing import Any

import torch

from cuqmv._torch import fusing
from cuqmv._torch.experts import Experts
from cuqmv._torch.layers import Linear


def fuse(model: Any) -> None:
    """Products give random numbers in place of their results, so that no kernel is compiled.

    Zeros would not do: the trial finds a write to a tensor by the change in its values.
    """
    products: list[Any] = [
        module for module in model.modules() if isinstance(module, Linear | Experts)
    ]

    def run() -> None:
        random = torch.Generator(model.device).manual_seed(0)
        for module in products:
            module.forward = partial(_noise, random, getattr(module, "out_features", None))
        try:
            model(**_inputs(model, random))
        finally:
            for module in products:
                del module.forward

    try:
        if products:
            fusing.fuse(model, run)
    except Exception as error:  # The model's own code may raise anything.
        warnings.warn(
            f"the model is not fused, since it failed on a made-up input ({error!r}); "
            "call cuqmv.torch.fuse_ with a real one",
            stacklevel=3,
        )


def _noise(random: Any, width: int | None, *arguments: Any, **options: Any) -> torch.Tensor:
    x = [*arguments, *options.values()][0]
    return x.new_empty((*x.shape[:-1], width or x.shape[-1])).normal_(generator=random)


def _inputs(model: Any, random: Any) -> dict[str, torch.Tensor]:
    config, takes = model.config, inspect.signature(model.forward).parameters
    ids = torch.tensor([[1, 2]], device=model.device)  # One may be padding, whose row is zeros.
    floats = partial(torch.randn, generator=random, dtype=model.dtype, device=model.device)
    name = model.main_input_name
    if name == "input_features":
        inputs = {name: floats(1, config.num_mel_bins, 2 * config.max_source_positions)}
    elif name == "input_values":
        inputs = {name: floats(1, 4000)}
    elif name == "pixel_values":
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        size = getattr(vision, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        inputs = {name: floats(1, getattr(vision, "num_channels", 3), *sides)}
    else:
        inputs = {"input_ids": ids}
        if "pixel_values" in takes and not model.can_generate():
            inputs["pixel_values"] = floats(1, 3, *[config.vision_config.image_size] * 2)
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = ids
    return inputs
