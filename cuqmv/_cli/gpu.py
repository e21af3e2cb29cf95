"""Finding out whether cuqmv can use a GPU here."""

import numpy as np

import cuqmv


def current_gpu() -> str:
    """Its name, such as 'cuda:0', or a RuntimeError that says what is missing."""
    return cuqmv.pack(np.zeros((1, 1), np.uint8), np.ones((1, 1))).to("cuda").device
