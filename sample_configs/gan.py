"""A GAN that learns to draw scikit-learn's handwritten digits of 8 by 8 pixels."""

import attrs
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.utils.data import TensorDataset

from hookloop import Run, hookimpl


def mlp(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Linear(inputs, width), nn.LeakyReLU(0.2)),
        *(nn.Linear(width, width), nn.LeakyReLU(0.2)),
        nn.Linear(width, outputs),
    )


@attrs.define
class DigitGan:
    width: int = 128
    """The width of both networks."""
    noise: int = 16
    """The size of the generator's input."""
    lr: float = 2e-3
    """The learning rate of both optimizers."""

    @hookimpl
    def build_dataset(self, split: str) -> TensorDataset | None:
        images = torch.tensor(load_digits().data, dtype=torch.float32) / 16
        return {"train": TensorDataset(images[256:]), "val": TensorDataset(images[:256])}.get(split)

    @hookimpl
    def build_model(self) -> nn.Module:
        generator = mlp(self.noise, self.width, 64).append(nn.Sigmoid())
        return nn.ModuleDict({"critic": mlp(64, self.width, 1), "generator": generator})

    @hookimpl
    def build_optimizer(self, model: nn.Module) -> dict[str, torch.optim.Optimizer]:
        return {
            name: torch.optim.Adam(part.parameters(), self.lr, betas=(0.5, 0.99))
            for name, part in model.named_children()
        }

    @hookimpl
    def train_step(self, run: Run) -> None:
        run.update("critic")
        run.update("generator")

    @hookimpl
    def compute_loss(self, model: nn.Module, batch: list[Tensor], update: str | None) -> Tensor:
        [real] = batch
        fake = model.generator(torch.randn(len(real), self.noise, device=real.device))
        if update == "generator":
            return softplus(-model.critic(fake)).mean()
        # Validation has no update, and so scores the critic too.
        return (softplus(-model.critic(real)) + softplus(model.critic(fake.detach()))).mean()

    @hookimpl
    def on_eval_start(self, run: Run) -> None:
        """Shows 64 digits, from the same noise each time. The ema plugin's weights are in place."""
        noise = torch.randn(64, self.noise, generator=torch.Generator().manual_seed(0))
        digits = run.model.generator(noise.to(run.device)).view(8, 8, 8, 8)
        sheet = nn.functional.pad(digits, (1, 1, 1, 1)).transpose(1, 2).reshape(1, 80, 80)
        run.hook.on_media(name="val/digits", kind="image", value=sheet)
