"""Predicts the memory that an operator takes behind the allocator's back."""

from dataclasses import dataclass

from snugfit.torch_internals import OperatorInfo
from snugfit.units import MIB

# Less than this fits in the slack, and cannot be told from noise.
_NOTICEABLE_BYTES = 4 * MIB


@dataclass(slots=True)
class _Sample:
    operand_bytes: int
    hidden_bytes: int


class WorkspaceModel:
    """Learns from each operator's largest call so far, and scales that to others."""

    def __init__(self) -> None:
        self._samples: dict[str, _Sample] = {}

    def predict(self, info: OperatorInfo, operand_bytes: int) -> int:
        sample = self._samples.get(info.name)
        if sample is None or operand_bytes > 2 * sample.operand_bytes:
            guess_bytes = operand_bytes * info.row.workspace
        elif sample.hidden_bytes:
            guess_bytes = (
                sample.hidden_bytes * 5 // 4 * operand_bytes // max(sample.operand_bytes, 1)
            )
        else:
            return 0
        return guess_bytes if guess_bytes >= _NOTICEABLE_BYTES else 0

    def learn(self, name: str, operand_bytes: int, hidden_bytes: int) -> None:
        if hidden_bytes < _NOTICEABLE_BYTES:
            hidden_bytes = 0
        sample = self._samples.get(name)
        if sample is None or operand_bytes > 2 * sample.operand_bytes:
            self._samples[name] = _Sample(operand_bytes, hidden_bytes)
        elif hidden_bytes and 2 * operand_bytes >= sample.operand_bytes:
            scaled_bytes = hidden_bytes * sample.operand_bytes // max(operand_bytes, 1)
            sample.hidden_bytes = max(sample.hidden_bytes, scaled_bytes)
