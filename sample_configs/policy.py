"""REINFORCE learns to park a cart: to push it from a random place to the middle, and stop there."""

import attrs
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from hookloop import Run, hookimpl


def move(states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """The environment. An action of 0, 1 or 2 pushes left, not at all, or right."""
    place, speed = states.unbind(-1)
    speed = speed + 0.3 * (actions - 1)
    place = place + 0.2 * speed
    return torch.stack([place, speed], -1), (1 - 2 * place.abs()).clamp(min=0)


@attrs.define
class Parking:
    """A sample is one episode. Its reward is 1 for each move in the middle, and less nearby."""

    moves: int = 16
    """The length of an episode."""

    @hookimpl
    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 3))

    @hookimpl
    def build_rollout(self, run: Run, model: nn.Module, size: int) -> dict[str, Tensor]:
        """Plays `size` episodes with this step's weights."""
        state = torch.zeros(size, 2, device=run.device)
        state[:, 0].uniform_(-1, 1)
        played = []
        for _ in range(self.moves):
            action = Categorical(logits=model(state)).sample()
            after, reward = move(state, action)
            played.append((state, action, reward))
            state = after
        states, actions, rewards = (torch.stack(part, 1) for part in zip(*played, strict=True))
        to_go = rewards.flip(1).cumsum(1).flip(1)
        advantages = to_go - to_go.mean(0)
        return {"states": states, "actions": actions, "rewards": rewards, "advantages": advantages}

    @hookimpl
    def compute_loss(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        policy = Categorical(logits=model(batch["states"]))
        return {
            "loss": -(policy.log_prob(batch["actions"]) * batch["advantages"]).mean(),
            "reward": batch["rewards"].mean(),
            "entropy": policy.entropy().mean(),
        }
