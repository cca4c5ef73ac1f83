"""Calls of every operator that has a tiling rule, over layouts, overlap, broadcasting and types.

A case is a function of a `Maker`, which gives the same tensors each time for the same seed.
"""

import contextlib
import copy
import math
import random

import torch

from snugfit.memory.operands import tensors_in
from snugfit.memory.tiling.elementwise import elementwise
from snugfit.memory.tiling.rules import out_names, rule_for
from snugfit.torch_internals import operator_named
from snugfit.torch_internals.dispatch import touches_memory

aten = torch.ops.aten

FLOATS = (torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16)
OTHERS = (torch.int64, torch.uint8, torch.bool, torch.complex64)
LAYOUTS = ("plain", "permuted", "channels last", "stepped", "cropped", "offset", "expanded")

_NOISE = []


class Maker:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = lambda *choices: self.random.choice(choices)
        self.dtype = self.pick(*FLOATS, *FLOATS, *OTHERS)
        self.layout = self.pick("plain", *LAYOUTS)
        self.is_mixed = self.chance(0.4)  # or else all operands have one layout
        self.threads = self.pick(1, 1, 2, 2, 3, 4, 8, 11)
        self._spread = self.pick(4, 4, 900)  # 16 bits cannot hold the larger integers
        self._order_seed = self.random.random()

    def chance(self, share):
        return self.random.random() < share

    def __call__(self, *shape, dtype=None):
        layout = self.pick(*LAYOUTS) if self.is_mixed else self.layout
        dims, dtype = list(range(len(shape))), dtype or self.dtype
        if not shape or layout == "plain":
            return self.values(shape, dtype)
        if layout == "offset":
            return self.values((math.prod(shape) + 3,), dtype)[3:].view(shape)
        if layout == "stepped":
            return self.values((*shape[:-1], 2 * shape[-1]), dtype)[..., ::2]
        if layout == "cropped":
            return self.values((*shape[:-1], shape[-1] + 5), dtype)[..., :-5]
        if layout == "expanded":
            dim = self.pick(*dims)
            return self.values([1 if d == dim else shape[d] for d in dims], dtype).expand(shape)
        if layout == "permuted":
            (self.random if self.is_mixed else random.Random(self._order_seed)).shuffle(dims)
        elif len(dims) > 2:
            dims.append(dims.pop(1))
        stored = self.values([shape[dim] for dim in dims], dtype)
        return stored.permute(sorted(range(len(dims)), key=dims.__getitem__))

    def values(self, shape, dtype):
        if not _NOISE:
            _NOISE.append(torch.randn(2**22, generator=torch.Generator().manual_seed(0)))
        count, start = math.prod(shape) * (1 + dtype.is_complex), self.random.randrange(2**16)
        noise = _NOISE[0][start : start + count]
        if dtype.is_complex:
            return torch.view_as_complex(noise.clone().view(*shape, 2))
        if not dtype.is_floating_point:
            noise = noise > 0 if dtype is torch.bool else noise.abs() * self._spread + 1
        return noise.to(dtype, copy=True).view(shape)

    def like(self, tensor):
        return self(*tensor.shape, dtype=tensor.dtype)

    def indexes(self, stop, *shape):
        return (self(*shape, dtype=torch.float32).abs() * 1e4).long() % stop

    def maybe(self, *shape):
        return self(*shape) if self.chance(0.7) else None

    def mask(self, count):
        return [self.chance(0.7) for _ in range(count)]


def kernels_with_rules():
    """By their full name."""
    names = sorted(filter(touches_memory, torch._C._dispatch_get_all_op_names()))
    known = (name for name in names if hasattr(aten, name[len("aten::") :].partition(".")[0]))
    return {name: info for name in known if rule_for(info := operator_named(name))}


def arguments_for(name, make):
    """Positional and by keyword."""
    info = operator_named(name)
    if rule_for(info) is elementwise:
        args, kwargs = _elementwise(name, make)
    else:
        made = CASES[info.name](make, name)
        args, kwargs = made if isinstance(made[-1], dict) else (made, {})
    return args, kwargs | _outs(info, args, kwargs, make)


def _outs(info, args, kwargs, make):
    """Outputs that are right, empty, of another size, layout or type, or that overlap an input."""
    if not (names := out_names(info)):
        return {}
    for dtype in (make.dtype, torch.int64, torch.bool)[: 1 if trusts_outs(info) else 3]:
        empty = {n: torch.empty(0, dtype=torch.int64 if n == "indices" else dtype) for n in names}
        with contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError):
            results = tensors_in(info.run(*copy.deepcopy(args), **kwargs | empty))
            break
    else:
        return empty

    def out_for(result):
        kind = make.pick("right", "right", "empty", "empty", "size", "layout", "type", "input")
        alike = [t for t in tensors_in(args) if (t.shape, t.dtype) == (result.shape, result.dtype)]
        alike = [tensor for tensor in alike if tensor.is_contiguous() or not trusts_outs(info)]
        if kind == "input" and alike and len(names) == 1:
            return make.pick(*alike)
        if kind in ("layout", "type") and trusts_outs(info):
            kind = "right"
        if kind == "layout":
            return make.like(result)
        if kind in ("empty", "size"):
            return result.new_zeros(make.pick(3, result.numel() + 5) * (kind == "size"))
        dtype = make.pick(*FLOATS, *OTHERS) if kind == "type" else result.dtype
        return torch.zeros_like(result, dtype=dtype)

    return dict(zip(names, map(out_for, results), strict=True))


def trusts_outs(info):
    """Some of these would write out of bounds, given an output of another layout or type."""
    return rule_for(info) is not elementwise and info.row.tiling not in ("product", "reduction")


def checks_shapes(name):
    """The others trust autograd or their wrapper, and would read out of bounds."""
    return not any(
        word in name for word in ("backward", "batch_norm", "group_norm", "attention", "rnn")
    )


def spoil(args, make):
    """Gives one tensor another length, as a mistaken program would."""
    places = [i for i, arg in enumerate(args) if torch.is_tensor(arg) and arg.dim()]
    if not places:
        return args
    place = make.pick(*places)
    tensor = args[place]
    dim = make.random.randrange(tensor.dim())
    length = tensor.shape[dim]
    wrong = make.pick(length // 2, length - 1, length // 3, 1, 2 * length) or 1
    spoilt = torch.cat([tensor, tensor], dim).narrow(dim, 0, wrong).clone()
    return (*args[:place], spoilt, *args[place + 1 :])


_SHAPES = [
    (70_001,),
    (370_011,),
    (300, 301),
    (263, 263),
    (3, 7, 61, 67),
    (1, 9, 1, 9001),
    (2, 50),
    (3, 5001),
    (24, 1, 22, 1024),
]

_OVERLAPS = [
    lambda whole: (whole, whole),
    lambda whole: (whole, whole.transpose(0, -1)),
    lambda whole: (whole[1:], whole[:-1]),
    lambda whole: (whole[:-1], whole[1:]),
    lambda whole: (whole[..., 1:], whole[..., :-1]),
    lambda whole: (whole[..., 1::2], whole[..., :-1:2]),
    lambda whole: (whole, whole[0]),
    lambda whole: (whole, whole[..., :1]),
    lambda whole: (whole, whole[(0,) * whole.dim()]),
    lambda whole: (whole.unfold(0, 2, 1), whole.new_ones(2)),
]


def _elementwise(name, make):
    base, _, overload = name[len("aten::") :].partition(".")
    schema = getattr(getattr(aten, base), overload or "default")._schema
    shape = make.pick(*_SHAPES)
    shared = list(make.pick(*_OVERLAPS)(make(*shape))) if make.chance(0.25) else []
    if shared and math.prod(map(max, shared[0].shape, shared[1].shape)) > 2**24:
        shared = []  # the two would broadcast to gigabytes
    shape = shared[0].shape if shared else shape

    def tensor(argument):
        if argument.name in ("mask", "condition"):
            return make(*shape, dtype=torch.bool)
        if shared:
            return shared.pop(0)
        if argument.name == "value":
            return make()
        own = shape
        if make.chance(0.1):
            own = [shape[0], *[1] * (len(shape) - 1)]
        elif make.chance(0.2):
            own = [make.pick(size, size, 1) for size in shape][make.pick(0, 0, 1, len(shape)) :]
        is_mixed = make.chance(0.1) and "backward" not in name
        return make(*own, dtype=make.pick(*FLOATS, *OTHERS) if is_mixed else None)

    def value(argument):
        kind = str(argument.type)
        if "Tensor" in kind:
            return tensor(argument)
        if argument.name in _CHOICES:
            return make.pick(*_CHOICES[argument.name])
        if "number" in kind or "float" in kind:
            return make.pick(1, 2, 0.3, 0.5, -1.7)
        if argument.has_default_value():
            return argument.default_value
        return {"int": 1, "bool": False}[kind]

    args = tuple(value(argument) for argument in schema.arguments if not argument.kwarg_only)
    return args, {a.name: value(a) for a in schema.arguments if a.kwarg_only and not a.is_out}


_CHOICES = {
    "alpha": (1, 1, 3),
    "eps": (0.3, 1e-6),
    "rounding_mode": (None, "floor", "trunc"),
    "approximate": ("none", "tanh"),
    "dtype": (None, None, torch.bfloat16, torch.float64, torch.int32),
    "memory_format": (
        None,
        None,
        torch.preserve_format,
        torch.contiguous_format,
        torch.channels_last,
    ),
}

_FORMATS = torch.contiguous_format, torch.channels_last

CASES = {}


def _case(names):
    return lambda case: CASES.update(dict.fromkeys(names.split(), case))


def _images(make, dims=2):
    sides = make.pick((21, 23, 5), (8, 8, 8), (40, 41, 4))[:dims]
    return make(make.pick(1, 2, 7), make.pick(4, 20, 36), *sides)


def _rows(make):
    return make(*make.pick((90, 1001), (3, 50, 333), (2, 9, 5, 64), (700, 7), (3, 40_000)))


@_case("_softmax _log_softmax _safe_softmax")
def _softmax(make, name):
    rows = _rows(make)
    return rows, make.pick(-1, -1, 0, 1), None if "safe" in name else False


@_case("_softmax_backward_data _log_softmax_backward_data")
def _softmax_backward(make, name):
    rows = _rows(make)
    return rows, make.like(rows), make.pick(-1, -1, 0, 1), rows.dtype


@_case("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def _loss(make, name):
    batch, *plane = make.pick((3, 20, 31), (1, 9, 9)) if "2d" in name else (make.pick(9, 3000),)
    scores, targets = (
        make(batch, 11, *plane),
        make.indexes(11 + ("forward" in name and make.chance(0.2)), batch, *plane),
    )
    reduction = make.pick(0, 1, 2)
    rest = scores, targets, make.pick(None, make(11).abs()), reduction, make.pick(-100, 3)
    if "forward" in name:
        return rest
    rest = scores.contiguous() if plane else scores, *rest[1:]  # as `cross_entropy` has them
    return make(*(() if reduction else targets.shape)), *rest, make()


@_case("native_batch_norm native_batch_norm_backward")
def _batch_norm(make, name):
    images, training = _images(make, make.pick(0, 1, 2, 2, 3)), make.chance(0.7)
    channels = images.shape[1]
    running = make.values([channels], make.dtype), make(channels).abs()
    if training and make.chance(0.3):
        running = None, None
    if "backward" not in name:
        return images, make.maybe(channels), make.maybe(channels), *running, training, 0.1, 1e-5
    saved = [make.values([channels * training], make.dtype).abs() for _ in range(2)]
    weight = make.values([channels], make.dtype)
    return make.like(images), images, weight, *running, *saved, training, 1e-5, make.mask(3)


@_case("native_layer_norm native_layer_norm_backward")
def _layer_norm(make, name):
    rows = _rows(make)
    shape = rows.shape[-make.pick(1, 1, 2) :]
    if "backward" not in name:
        return rows, shape, make.maybe(*shape), make.maybe(*shape), 1e-5
    weights, mask = (make(*shape), make(*shape)), make.pick([True, False, False], make.mask(3))
    statistics = aten.native_layer_norm(rows, shape, *weights, 1e-5)[1:]
    return make.like(rows), rows, shape, *statistics, *weights, mask


@_case("native_group_norm native_group_norm_backward")
def _group_norm(make, name):
    images = _images(make).contiguous(memory_format=make.pick(*_FORMATS))  # as its wrapper does
    batch, channels, *plane = images.shape
    weight = make.values([channels], make.dtype)
    sizes = batch, channels, math.prod(plane), make.pick(1, 2, 4)
    if "backward" not in name:
        return images, weight, make.pick(None, weight.flip(0)), *sizes, 1e-5
    statistics = [make.values((batch, sizes[-1]), make.dtype) for _ in range(2)]
    mask = make.pick([True, False, False], [True, *make.mask(2)])  # or torch itself can crash
    return (
        torch.empty_like(images).copy_(make.like(images)),
        images,
        *statistics,
        weight,
        *sizes,
        mask,
    )


@_case("mm bmm addmm baddbmm")
def _product(make, name):
    batch, (rows, inner, columns) = (
        (5,) * ("bmm" in name),
        make.pick((40, 9, 3), (2, 50, 2), (4, 4, 60)),
    )
    factors = make(*batch, rows, inner), make(*batch, inner, columns)
    if ".dtype" in name:
        factors += (torch.float32,)
    if "add" not in name:
        return factors
    bias = make(*make.pick((columns,), (rows, 1), (*batch, rows, columns), ()))
    return (bias, *factors), {"beta": make.pick(1, 0, 2), "alpha": make.pick(1, 3)}


@_case("convolution convolution_backward")
def _convolution(make, name):
    images, transposed = make(make.pick(1, 1, 4), 6, 9, 10), make.chance(0.3)
    groups = make.pick(1, 1, 2, 6)
    weight, stride = make(6, 6 // groups, 3, 3), make.pick(1, 2)
    options = [stride] * 2, [1, 1], [1, 1], transposed, [0, 0], groups
    if "backward" not in name:
        return images, weight, make.maybe(6), *options
    result = aten.convolution(images, weight, None, *options)
    return make.like(result), images, weight, [6], *options, make.mask(3)


@_case("""
    max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward
    max_pool3d_with_indices max_pool3d_with_indices_backward avg_pool3d avg_pool3d_backward
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward adaptive_max_pool2d
    adaptive_max_pool2d_backward
""")
def _pooling(make, name):
    dims = 3 if "3d" in name else 2
    images = _images(make, dims)
    images = images[0] if make.chance(0.2) else images
    options = [[3] * dims, [2] * dims, [1] * dims]
    options += [[1] * dims, False] if "max" in name else [False, make.chance(0.5), None]
    if "adaptive" in name:
        options = [make.pick([3, 5], [1, 1])]
    if "backward" not in name:
        return images, *options
    result = getattr(aten, name[len("aten::") :].partition("_backward")[0])(images, *options)
    result, *indexes = result if "max" in name else [result]
    return make.like(result), images, *([] if "adaptive" in name else options), *indexes


@_case("""
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
""")
def _attention(make, name):
    batch, heads = make.pick((1, 6), (4, 2))
    inputs = [make.values((batch, 20, heads, 8), make.dtype).transpose(1, 2) for _ in range(4)]
    mask = make.pick(None, make(20, 20), make(batch, 1, 20, 20), make(batch, heads, 20, 20))
    options = {"attn_mask": mask, "scale": make.pick(None, 0.3)}
    if "backward" not in name:
        return (*inputs[:3], 0.0, mask is None), options
    results = aten._scaled_dot_product_flash_attention_for_cpu(*inputs[:3], **options)
    return (inputs[3], *inputs[:3], *results, 0.0, False), options


@_case("sum mean linalg_vector_norm")
def _reduction(make, name):
    tensor, dtype = make(6, 20, 9), {"dtype": make.pick(None, None, torch.float64, torch.int32)}
    along = make.pick([0], [-1], [0, 2], [], None, [1, 1], [3]), make.chance(0.5)
    if "norm" in name:
        return (tensor, make.pick(2, 1, 0, -1, 3, math.inf, -math.inf), *along), dtype
    return (
        tensor,
        *(along if name.endswith(("dim", "dim_IntList", "IntList_out", "mean.out")) else ()),
    ), dtype


@_case("mkldnn_rnn_layer mkldnn_rnn_layer_backward")
def _lstm(make, name):
    steps, batch, is_reversed, has_biases = make.pick(1, 5, 23), make.pick(1, 6), *make.mask(2)
    shapes = (steps, batch, 7), (40, 7), (40, 10), (40,), (40,), (batch, 10), (batch, 10)
    first = [make.values(shape, torch.float32) * 0.3 for shape in shapes]
    forward = *first, is_reversed, [], 2, 10, 1, has_biases, False, False, True
    if "backward" not in name:
        return forward
    *results, workspace = aten.mkldnn_rnn_layer(*forward)
    gradients = [make(*result.shape, dtype=torch.float32) for result in results]
    gradients = [gradients[0], *(make.pick(gradient, None) for gradient in gradients[1:])]
    options = is_reversed, 2, 10, 1, has_biases, True, False, [], False
    return *first, *results, *gradients, *options, workspace


@_case("embedding")
def _embedding(make, name):
    indexes = make.indexes(make.pick(50, 50, 50, 51), *make.pick((700,), (3, 40), ()))
    return make(50, 33), indexes.to(make.pick(torch.int64, torch.int32, torch.int64, torch.uint8))


@_case("embedding_dense_backward")
def _embedding_backward(make, name):
    shape = make.pick((700,), (3, 40))
    return make(*shape, 33), make.indexes(50, *shape), 50, make.pick(-1, 7), make.chance(0.3)
