import sys

import lightning
import torch
import torchvision
from torchvision import transforms

data, out = sys.argv[1:]


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torchvision.models.resnet34(num_classes=3)

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.network(images), labels)

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


def loader(split, crop, **options):
    prepare = transforms.Compose([crop(224), transforms.ToTensor()])
    images = torchvision.datasets.ImageFolder(f"{data}/classes/{split}", prepare)
    return torch.utils.data.DataLoader(images, 16, num_workers=2, **options)


lightning.Trainer(max_epochs=3, default_root_dir=out).fit(
    Classifier(),
    loader("train", transforms.RandomResizedCrop, shuffle=True),
    loader("test", transforms.CenterCrop),
)
