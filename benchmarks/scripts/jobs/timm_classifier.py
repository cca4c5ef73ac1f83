import sys

import timm.data
import timm.optim
import timm.utils
import torch

data, out = sys.argv[1:]
model = timm.create_model("efficientnet_b0", num_classes=3, drop_rate=0.2, drop_path_rate=0.1)
average = timm.utils.ModelEmaV3(model, decay=0.99)
optimizer = timm.optim.create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.05)
saver = timm.utils.CheckpointSaver(model, optimizer, model_ema=average, checkpoint_dir=out)
mixup = timm.data.Mixup(mixup_alpha=0.2, cutmix_alpha=1.0, num_classes=3)


def loader(split, **options):
    images = timm.data.create_dataset("", f"{data}/classes/{split}")
    return timm.data.create_loader(images, 224, 16, num_workers=2, use_prefetcher=False, **options)


training, test = loader("train", is_training=True, auto_augment="rand-m9"), loader("test")
for epoch in range(3):
    model.train()
    for batch in training:
        images, targets = mixup(*batch)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), targets).backward()
        optimizer.step()
        average.update(model)
    model.eval()
    with torch.no_grad():
        right = sum(int((model(images).argmax(1) == labels).sum()) for images, labels in test)
    saver.save_checkpoint(epoch, metric=right)
