"""The sampling settings of a model's files, as arguments of `generate`."""

from pathlib import Path

import numpy as np
import pytest

import cuqmv
from cuqmv._checkpoints.files import File
from cuqmv._checkpoints.sampling import read_sampling
from cuqmv._checkpoints.tools.settings import Settings
from tests.support.vocabularies import write_files

QWEN = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
PENALTY = {"repetition_penalty": 1.1}


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        ({"do_sample": True} | QWEN | PENALTY, QWEN | PENALTY),
        (QWEN | PENALTY, PENALTY),
        ({"do_sample": True, "top_p": None}, {"temperature": 1, "top_k": 50}),
        (
            {"do_sample": True, "top_k": 0, "top_p": 1, "min_p": 0.1},
            {"temperature": 1, "min_p": 0.1},
        ),
        ({"do_sample": True, "temperature": 0}, {}),
    ],
)
@pytest.mark.parametrize("file", ["generation_config", "config"])
def test_a_folder_means_what_it_does_to_transformers(tmp_path, file, config, wanted):
    assert read_sampling(write_files(tmp_path, **{file: config}), tmp_path) == wanted


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({}, {}),
        ({"temp": float(np.float32(0.6)), "top_k": 20, "top_p": float(np.float32(0.95))}, QWEN),
        ({"top_k": -1, "min_p": 0.1}, {"temperature": 0.8, "min_p": 0.1}),
        ({"temp": 0.0, "top_k": 5, "penalty_repeat": 1.1}, PENALTY),
        ({"penalty_repeat": 1.1, "penalty_last_n": 0}, {}),
    ],
)
def test_a_gguf(keys, wanted):
    keys = {f"general.sampling.{key}": value for key, value in keys.items()}
    settings = Settings(File(Path(__file__)), keys | {"general.architecture": "llama"})
    assert read_sampling(settings, Path()) == wanted


def test_settings_that_are_not_obeyed_are_named(tmp_path):
    with pytest.warns(UserWarning, match="num_beams is not supported"):
        read_sampling(write_files(tmp_path, generation_config={"num_beams": 4}), tmp_path)
    settings = write_files(tmp_path, generation_config={"do_sample": True, "top_p": "0.9"})
    with pytest.raises(cuqmv.CheckpointError, match=r"generation_config.json.*top_p is '0.9'"):
        read_sampling(settings, tmp_path)
