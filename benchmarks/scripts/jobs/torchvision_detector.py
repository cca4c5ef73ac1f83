import sys
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision.transforms.functional import to_tensor

data, out = map(Path, sys.argv[1:])


def read(paths):
    images, targets = [to_tensor(Image.open(path)) for path in paths], []
    for path in paths:
        labels = data / "boxes/labels" / path.parent.name / f"{path.stem}.txt"
        rows = torch.from_numpy(np.loadtxt(labels, np.float32, ndmin=2))
        boxes = torchvision.ops.box_convert(rows[:, 1:], "cxcywh", "xyxy")
        pixels = torch.tensor([640, 480] * 2)
        targets.append({"boxes": boxes * pixels, "labels": rows[:, 0].long() + 1})
    return images, targets


def loader(split, count, **options):
    paths = sorted((data / "boxes/images" / split).iterdir())[:count]
    return torch.utils.data.DataLoader(paths, 4, collate_fn=read, num_workers=2, **options)


model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_fpn(
    weights_backbone=None, num_classes=4, min_size=480
)
optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, weight_decay=1e-4)
for epoch in range(3):
    model.train()
    for images, targets in loader("train", 16, shuffle=True):
        loss = sum(model(images, targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.inference_mode():
        found = sum(len(one["boxes"]) for images, _ in loader("test", 4) for one in model(images))
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "found": found}
    torch.save(state, out / f"{epoch}.pt")
