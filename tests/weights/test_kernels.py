"""The native decoders and products, in every instruction set that this processor has."""

import gguf
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from snugfit.weights import kernels, on_gpu
from snugfit.weights.kernels import PRECISIONS, Layout
from snugfit.weights.precision import Precision

Type = gguf.GGMLQuantizationType
DECODED_BY_GGUF = [Type.F32, Type.F16, *gguf.quants._type_traits]

# The error of a product, against its norm.
TOLERANCES = {Precision.FLOAT32: 1e-6, Precision.BFLOAT16: 4e-3, Precision.INT8: 0.015}


def random_bytes(kind, rows, columns):
    shape = gguf.quant_shape_to_byte_shape((rows, columns), kind)
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def multiply(inputs, stored, layout, precision, transposed=False, low_rank=None, using=None):
    result = torch.full((len(inputs), layout.columns if transposed else layout.rows), torch.nan)
    using, number = using or kernels.available()[0], PRECISIONS.index(precision)
    using.multiply(inputs, [stored], layout, number, transposed, low_rank, result)
    return result


def error(result, expected):
    return ((result - expected).norm() / expected.norm()).item()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_decoder_has_the_bits_of_the_gguf_package():
    """On random bytes, which have every kind of scale: denormal, infinite and NaN."""
    for kind in DECODED_BY_GGUF:
        stored = random_bytes(kind, 64, 1024 if gguf.GGML_QUANT_SIZES[kind][0] > 1 else 1021)
        expected = torch.from_numpy(gguf.dequantize(stored, kind).copy())
        for using in kernels.available():
            assert using.encodings[kind].name == kind.name
            assert using.encodings[kind][2:] == gguf.GGML_QUANT_SIZES[kind]
            values = using.decode([torch.from_numpy(stored)], Layout(kind, *expected.shape))
            same = values.view(torch.int32) == expected.view(torch.int32)
            assert (same | (values.isnan() & expected.isnan())).all(), (kind.name, using.name)


def test_the_decoders_for_a_gpu_have_the_same_bits():
    native = kernels.available()[0]
    cases = [
        ([torch.from_numpy(random_bytes(kind, 16, 512))], Layout(kind, 16, 512, head_rows))
        for kind in DECODED_BY_GGUF
        for head_rows in (0, 8)
    ]
    codes = torch.randint(256, (7 * 45,), dtype=torch.uint8)
    four_bit = Layout(kernels.encoding_named("NF4").number, 7, 90, scale_block=64)
    cases.append(([codes, torch.randn(16), torch.randn(10).view(torch.uint8)], four_bit))
    nested = [codes, torch.randn(273), codes[:10], torch.randn(3).view(torch.uint8)]
    cases.append((nested, four_bit._replace(outer_block=4)))
    for parts, layout in cases:
        values, expected = on_gpu.decode(parts, layout), native.decode(parts, layout)
        torch.testing.assert_close(
            values, expected, rtol=0, atol=0, equal_nan=True, msg=str(layout)
        )


def test_products_on_every_encoding():
    """They equal those on the decoded values, so each part of each row is found where it lies."""
    torch.manual_seed(0)
    for kind in DECODED_BY_GGUF:
        stored = torch.from_numpy(random_bytes(kind, 40, 768))
        layout = Layout(kind, 40, 768, head_rows=8)
        values = kernels.available()[0].decode([stored], layout)
        for transposed, tokens in ((False, 2), (False, 9), (True, 9)):
            inputs = torch.randn(tokens, 40 if transposed else 768)
            encoded, decoded = (
                multiply(inputs, *weights, Precision.FLOAT32, transposed)
                for weights in ((stored, layout), (values, Layout(0, 40, 768)))
            )
            torch.testing.assert_close(encoded, decoded, rtol=0, atol=0, equal_nan=True)


sizes = st.integers(1, 70) | st.integers(250, 300)


@settings(max_examples=25)
@given(st.integers(1, 40), sizes, sizes, st.booleans(), st.integers(0, 20))
@example(5, 33, 1300, False, 8)
@example(17, 1300, 290, True, 8)
@example(4, 70, 2100, False, 3)
def test_products_against_float64(tokens, rows, columns, transposed, rank):
    torch.manual_seed(0)
    weights, layout = torch.randn(rows, columns) + 1, Layout(0, rows, columns)
    inputs = torch.randn(tokens, rows if transposed else columns)
    narrow = torch.randn(tokens, rank)
    up = torch.randn(rank, columns) if transposed else torch.randn(rows, rank)
    turn = (lambda matrix: matrix.double()) if transposed else (lambda matrix: matrix.double().T)
    expected = inputs.double() @ turn(weights) + narrow.double() @ turn(up)
    usual_size = (inputs.double() ** 2 @ turn(weights) ** 2).sum().sqrt() + expected.norm()
    for precision, tolerance in TOLERANCES.items():
        arguments = inputs, weights, layout, precision, transposed, (narrow, up) if rank else None
        for using in kernels.available():
            result = multiply(*arguments, using)
            assert (result - expected).norm() < tolerance * usual_size, (precision, using.name)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_threads_change_no_bit(precision):
    inputs, weights = torch.randn(40, 700), torch.randn(700, 700)
    for transposed in (False, True):
        results = []
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            results.append(multiply(inputs, weights, Layout(0, 700, 700), precision, transposed))
        assert all(torch.equal(result, results[0]) for result in results)


def test_int8_does_not_saturate():
    """After the rotation, one value alone has the largest magnitude in every place."""
    spikes = torch.eye(256)
    for using in kernels.available():
        result = multiply(-spikes, spikes, Layout(0, 256, 256), Precision.INT8, using=using)
        torch.testing.assert_close(result, -spikes)


def test_int8_keeps_small_values_beside_huge_ones_and_a_large_mean():
    torch.manual_seed(0)
    weights, layout = torch.randn(512, 512), Layout(0, 512, 512)
    weights[:, ::20] = weights[::20] = 0
    with_outliers, with_mean = torch.randn(16, 512), torch.randn(16, 512) + 10
    with_outliers[:, ::20] = 1000
    for inputs in (with_outliers, with_mean):
        assert error(multiply(inputs, weights, layout, Precision.INT8), inputs @ weights.T) < 0.015
    gradient = torch.randn(16, 512).index_fill(1, torch.tensor(20), 100)  # only the rotation helps
    result = multiply(gradient, weights, layout, Precision.INT8, transposed=True)
    assert error(result, gradient @ weights) < 0.05


@pytest.mark.parametrize("precision", PRECISIONS)
def test_zeros_stay_zero_and_a_nan_is_not_lost(precision):
    inputs, weights = torch.randn(8, 300), torch.randn(40, 300)
    inputs[0], inputs[1, 290], inputs[2, 5], inputs[3] = 0, torch.nan, torch.inf, inputs[4] * 1e-20
    for using in kernels.available():
        result = multiply(inputs, weights, Layout(0, 40, 300), precision, using=using)
        assert not result[0].any()
        assert not result[1:3].isfinite().any()
        assert error(result[3] * 1e20, result[4]) < 0.01


def test_auto_takes_only_what_the_processor_has():
    fastest, *_ = kernels.available()
    assert fastest.has(kernels.choose(Precision.AUTO))
    assert not kernels.available()[-1].has(Precision.INT8)
    assert (kernels.choose(Precision.AUTO) is Precision.INT8) == (fastest.name != "portable")
