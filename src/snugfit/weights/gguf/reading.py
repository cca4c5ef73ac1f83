"""From a GGUF file to the configuration and the weights that transformers takes."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from snugfit.errors import DataError
from snugfit.weights.gguf.families import Family, family_named
from snugfit.weights.gguf.header import Header, read_header
from snugfit.weights.gguf.settings import ROPE_TENSORS, head_width, read_config
from snugfit.weights.matrix import Matrix


def open_model(path: Path) -> tuple[Header, Family]:
    header = read_header(path)
    if header.metadata.get("general.type") == "adapter":
        raise DataError(f"{path} is an adapter alone. Use its run's folder, or a merged file.")
    return header, family_named(header.require("general.architecture"), path)


def read_model(path: Path) -> tuple[Any, dict[str, Matrix | torch.Tensor]]:
    header, family = open_model(path)
    config, tensors = read_config(header, family), dict[str, Matrix | torch.Tensor]()
    width = head_width(config)
    for stored, matrix in header.tensors.items():
        if stored in ROPE_TENSORS:
            continue
        if not (name := family.own_name(stored)):
            kind = "a mixture of experts" if "_exp" in stored or "_inp" in stored else "no plain"
            raise DataError(
                f"{path} has the tensor {stored}, so it is {kind} {family.name} model, which "
                "snugfit cannot read from GGUF. Use the model's safetensors."
            )
        if family.is_interleaved(stored) and matrix.shape[0] % (width + width % 2):
            raise DataError(f"{path} is damaged: {stored} does not have heads of {width} rows.")
        if len(matrix.shape) > 1:
            head_rows = width if family.is_interleaved(stored) else 0
            tensors[name] = dataclasses.replace(matrix, head_rows=head_rows)
        elif family.is_interleaved(stored):
            tensors[name] = matrix.decode().view(-1, width // 2, 2).transpose(1, 2).flatten()
        else:
            tensors[name] = matrix.decode() - int(family.has_one_added(stored))
    return config, tensors
