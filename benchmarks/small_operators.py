"""Networks of many small operators, from random weights, where a cost per operator shows."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

from benchmarks.workloads import Batch, Classifier, Sampler, Workload, labelled

_CLASSES, _BINS, _OBJECTS, _PIXELS = 80, 16, 8, 320  # of the detector


def _conv(inputs, outputs, size=1, stride=1, groups=1, activation=nn.SiLU) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation(inplace=True))


class _Residual(nn.Sequential):
    def forward(self, inputs):
        return inputs + super().forward(inputs)


class _C2f(nn.Module):
    def __init__(self, inputs: int, outputs: int, depth: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = _conv(inputs, outputs), _conv((2 + depth) * half, outputs)
        self.inner = nn.ModuleList(
            _Residual(_conv(half, half, 3), _conv(half, half, 3)) for _ in range(depth)
        )

    def forward(self, inputs):
        parts = list(self.first(inputs).chunk(2, 1))
        for block in self.inner:
            parts.append(block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class _Detector(nn.Module):
    """A backbone, a two-way feature pyramid, and heads for boxes and classes at three scales."""

    def __init__(self) -> None:
        super().__init__()

        def stage(width: int, depth: int) -> nn.Module:
            return nn.Sequential(_conv(width // 2, width, 3, 2), _C2f(width, width, depth))

        def heads(outputs: int) -> nn.ModuleList:
            return nn.ModuleList(
                nn.Sequential(_conv(width, 64, 3), _conv(64, 64, 3), nn.Conv2d(64, outputs, 1))
                for width in (64, 128, 256)
            )

        self.stem = nn.Sequential(_conv(3, 16, 3, 2), stage(32, 1), stage(64, 2))
        self.stages = nn.ModuleList([stage(128, 2), stage(256, 1)])
        self.up = nn.ModuleList([_C2f(384, 128), _C2f(192, 64)])
        self.reduce = nn.ModuleList([_conv(64, 64, 3, 2), _conv(128, 128, 3, 2)])
        self.down = nn.ModuleList([_C2f(192, 128), _C2f(384, 256)])
        self.box_heads, self.class_heads = heads(4 * _BINS), heads(_CLASSES)

    def forward(self, images, boxes, labels):
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        for level, block in zip((1, 0), self.up, strict=True):
            larger = functional.interpolate(maps[level + 1], scale_factor=2)
            maps[level] = block(torch.cat([larger, maps[level]], 1))
        for level, reduce, block in zip((1, 2), self.reduce, self.down, strict=True):
            maps[level] = block(torch.cat([reduce(maps[level - 1]), maps[level]], 1))
        heads = zip(maps, self.box_heads, self.class_heads, strict=True)
        losses = [_detection_loss(box(x), classify(x), boxes, labels) for x, box, classify in heads]
        return SimpleNamespace(loss=sum(losses))


def _detection_loss(sides, scores, boxes, labels) -> torch.Tensor:
    """Class, overlap and distribution losses. How many cells match a box depends on the batch."""
    cells = sides.shape[-1]
    sides, scores = sides.flatten(2).mT.unflatten(2, (4, _BINS)), scores.flatten(2).mT
    with torch.no_grad():
        centres = torch.cartesian_prod(*[torch.arange(cells) + 0.5] * 2)[:, None]
        low, high = (boxes[:, None] * cells / _PIXELS).chunk(2, -1)
        distances = torch.cat([centres - low, high - centres], -1)
        depth, best = distances.amin(-1).max(-1)
        matched = depth > 0
        wanted = distances.take_along_dim(best[..., None, None], 2)[:, :, 0][matched]
        wanted = wanted.clamp(max=_BINS - 1.01)
        targets = functional.one_hot(labels.gather(1, best), _CLASSES) * matched[..., None]
    sides = sides[matched]
    found = sides.softmax(-1) @ torch.arange(float(_BINS))

    def area(box: torch.Tensor) -> torch.Tensor:
        return (box[:, 0] + box[:, 2]) * (box[:, 1] + box[:, 3])

    common, hull = area(found.minimum(wanted)), area(found.maximum(wanted))
    union = area(found) + area(wanted) - common
    overlap = 1 - common / union + (hull - union) / hull
    below, share = wanted.long(), wanted.frac()
    distribution = sum(
        functional.cross_entropy(sides.mT, bins, reduction="none") * weight
        for bins, weight in ((below, 1 - share), (below + 1, share))
    )
    classes = functional.binary_cross_entropy_with_logits(scores, targets.float())
    return 0.5 * classes + 7.5 * overlap.mean() + 1.5 * distribution.mean()


def detector() -> Workload:
    """In the manner of YOLO's nano models."""

    def batch(data: Sampler) -> Batch:
        low = data.integers(_PIXELS // 2, 8, _OBJECTS, 2)
        high = low + data.integers(_PIXELS // 2, 8, _OBJECTS, 2, start=16)
        return {
            "images": data.normal(8, 3, _PIXELS, _PIXELS),
            "boxes": torch.cat([low, high], -1),
            "labels": data.integers(_CLASSES, 8, _OBJECTS),
        }

    model = _Detector()
    return Workload(model, torch.optim.AdamW(model.parameters(), 1e-3), batch)


class _Gan(Workload):
    """DCGAN on images of 64 x 64: three backward passes and two updates in a step."""

    def __init__(self) -> None:
        def up(inputs: int, outputs: int, *geometry: int) -> nn.Module:
            convolution = nn.ConvTranspose2d(inputs, outputs, 4, *geometry, bias=False)
            return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(True))

        def down(inputs: int, outputs: int, norm=nn.BatchNorm2d) -> nn.Module:
            convolution = nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False)
            return nn.Sequential(convolution, norm(outputs), nn.LeakyReLU(0.2, True))

        def batch(data: Sampler) -> Batch:
            return {
                "real": data.normal(128, 3, 64, 64).tanh(),
                "noise": data.normal(128, 100, 1, 1),
            }

        generator = nn.Sequential(
            up(100, 512),
            *(up(2 * width, width, 2, 1) for width in (256, 128, 64)),
            nn.ConvTranspose2d(64, 3, 4, 2, 1, bias=False),
            nn.Tanh(),
        )
        discriminator = nn.Sequential(
            down(3, 64, nn.Identity),
            *(down(width, 2 * width) for width in (64, 128, 256)),
            nn.Conv2d(512, 1, 4, bias=False),
            nn.Sigmoid(),
        )
        model = nn.ModuleList([generator, discriminator])
        self._generator_optimizer, optimizer = (
            torch.optim.Adam(network.parameters(), 2e-4, (0.5, 0.999)) for network in model
        )
        super().__init__(model, optimizer, batch)

    def train(self, batch: Batch) -> float:
        generator, discriminator = self.model

        def backward(images: torch.Tensor, label: float) -> float:
            verdicts = discriminator(images)
            loss = functional.binary_cross_entropy(verdicts, torch.full_like(verdicts, label))
            loss.backward()
            return loss.item()

        discriminator.zero_grad()
        backward(batch["real"], 1)
        fake = generator(batch["noise"])
        backward(fake.detach(), 0)
        self.optimizer.step()
        generator.zero_grad()
        loss = backward(fake, 1)
        self._generator_optimizer.step()
        return loss


class _SqueezeExcite(nn.Sequential):
    def __init__(self, width: int) -> None:
        narrow = nn.Conv2d(width, width // 4, 1), nn.ReLU(), nn.Conv2d(width // 4, width, 1)
        super().__init__(nn.AdaptiveAvgPool2d(1), *narrow, nn.Hardsigmoid())

    def forward(self, inputs):
        return inputs * super().forward(inputs)


def mobile() -> Workload:
    """In the manner of MobileNetV3-Small."""
    # Each block's kernel size, expanded width, outputs and stride.
    shapes = [(3, 16, 16, 2), (3, 72, 24, 2), (3, 88, 24, 1), (5, 96, 40, 2), (5, 240, 40, 1)]
    shapes += [(5, 240, 40, 1), (5, 120, 48, 1), (5, 144, 48, 1), (5, 288, 96, 2)]
    shapes += [(5, 576, 96, 1)] * 2
    layers, inputs = [_conv(3, 16, 3, 2, activation=nn.Hardswish)], 16
    for size, wide, outputs, stride in shapes:
        kind = _Residual if (inputs, stride) == (outputs, 1) else nn.Sequential
        expand = [_conv(inputs, wide, activation=nn.Hardswish)] if wide != inputs else []
        depthwise = _conv(wide, wide, size, stride, wide, nn.Hardswish)
        project = _conv(wide, outputs, activation=nn.Identity)
        layers.append(kind(*expand, depthwise, _SqueezeExcite(wide), project))
        inputs = outputs
    layers += [_conv(96, 576, activation=nn.Hardswish), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    head = nn.Linear(576, 1024), nn.Hardswish(), nn.Dropout(0.2), nn.Linear(1024, 100)
    model = Classifier(*layers, *head)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    return Workload(model, optimizer, labelled(100, 32, 3, 224, 224))


def deep() -> Workload:
    """A hundred residual blocks of 128 units, as for tabular data."""

    def block() -> nn.Module:
        return _Residual(nn.LayerNorm(128), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))

    model = Classifier(*(block() for _ in range(100)), nn.LayerNorm(128), nn.Linear(128, 10))
    return Workload(model, torch.optim.AdamW(model.parameters(), 1e-4), labelled(10, 1024, 128))


class _Chain(nn.Module):
    def forward(self, inputs):
        for _ in range(1000):
            inputs = inputs + torch.tanh(inputs * -0.001)
        return inputs


def chain() -> Workload:
    """Six thousand operators of a few microseconds, on tensors large enough for snugfit to manage.

    Most of its memory is buffers that no step uses. At half of that, memory is not ample and steps
    are planned. But once those are swapped out, nothing needs to be moved or recomputed.
    """
    model = Classifier(nn.Linear(128, 128), _Chain())
    for index in range(32):
        model.register_buffer(f"idle{index}", torch.rand(2**22), persistent=False)
    return Workload(model, torch.optim.SGD(model.parameters(), 1e-2), labelled(128, 128, 128))


SMALL_OPERATORS = {
    "detector": detector,
    "DCGAN": _Gan,
    "mobile": mobile,
    "deep": deep,
    "chain": chain,
}
