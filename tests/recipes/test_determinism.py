"""What a recipe asks of torch on CUDA. The kernels here only report that, so no GPU is needed."""

import pytest
import torch

from snugfit.recipes.determinism import deterministic

_OFF, _WARN, _ERROR = range(3)


@pytest.mark.parametrize("kind", ["flash", "efficient"])
def test_only_the_gradient_of_fused_attention_must_be_deterministic(kind):
    tensor = torch.zeros(1)
    arguments = {
        "flash": (*[tensor] * 8, 1, 1, 0.0, False, tensor, tensor),
        "efficient": (*[tensor] * 9, 0.0, [True] * 4),
    }[kind]
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention_backward").default
    modes = []

    def kernel(*_):
        modes.append(torch.get_deterministic_debug_mode())
        return tuple(torch.zeros(1) for _ in operator._schema.returns)

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, kernel, "CPU")
    with deterministic(torch.device("cuda")):
        operator(*arguments)
        modes.append(torch.get_deterministic_debug_mode())
    operator(*arguments)
    assert modes == [_ERROR, _WARN, _OFF]
