"""Trains a classifier of handwritten digits with Lightning, inside a memory budget.

    python examples/lightning_trainer.py --memory 700MiB

Stop it at any time, and the same command goes on from the last checkpoint. The digits come
with scikit-learn.
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

import snugfit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="runs/lightning")
parser.add_argument("--memory", default="700MiB")
parser.add_argument("--width", type=int, default=128)
options = parser.parse_args()


class Digits(lightning.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()),
            *(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(64 * width, 10)),
        )

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        self.log("accuracy", (self.layers(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-4)


lightning.seed_everything(0)
images, labels = load_digits(return_X_y=True)
digits = list(zip(torch.tensor(images).float().view(-1, 1, 8, 8), labels, strict=True))

best = ModelCheckpoint(options.out, monitor="accuracy", mode="max")
latest = ModelCheckpoint(options.out, filename="last", enable_version_counter=False)
trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[best, latest], logger=False)
runtime = snugfit.attach(trainer, memory=options.memory)  # the one line that snugfit needs

loaders = DataLoader(digits[:1500], 100), DataLoader(digits[1500:], 100)
trainer.fit(Digits(options.width), *loaders, ckpt_path="last")
model = Digits.load_from_checkpoint(best.best_model_path)
print(f"accuracy {best.best_model_score:.3f}\n{runtime.stats()}")
