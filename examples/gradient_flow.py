"""Move one cloud onto another along the gradient of the Sinkhorn divergence."""

import matplotlib.pyplot as plt
import torch

from fastot.torch import SinkhornLoss


def main(picture="gradient_flow.png", size=2000):
    torch.manual_seed(0)
    turns = 3 * torch.pi * torch.rand(size).sqrt()
    target = torch.stack([turns.cos(), turns.sin()], 1) * turns[:, None] / 10
    target += 0.03 * torch.randn(size, 2)
    x = (torch.rand(size, 2) * 0.6 - torch.tensor([2.0, 0.3])).requires_grad_()
    colours = x[:, 1].detach().clone()

    loss, values = SinkhornLoss(reg=0.002), []
    optimiser = torch.optim.SGD([x], lr=0.15 * size)  # Each point has mass 1 / size.
    figure, axes = plt.subplots(1, 4, figsize=(14, 3), sharex=True, sharey=True, layout="tight")
    frames = dict(zip((0, 2, 5, 30), axes, strict=True))
    for step in range(31):
        optimiser.zero_grad()
        value = loss(x, target)
        value.backward()
        values.append(value.item())
        if ax := frames.get(step):
            ax.scatter(*target.T, s=3, color="0.8")
            ax.scatter(*x.detach().clone().T, s=3, c=colours)
            ax.set(title=f"step {step}: {values[-1]:.2g}", aspect="equal")
        optimiser.step()
    figure.savefig(picture, dpi=100)
    print(f"The divergence fell from {values[0]:.3g} to {values[-1]:.3g}; see {picture}")
    return values


if __name__ == "__main__":
    main()
