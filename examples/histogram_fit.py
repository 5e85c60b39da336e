"""Fit one histogram to another by descending the Sinkhorn gradient, in NumPy and in PyTorch."""

import numpy as np
import torch

import fastot

TARGET, START = np.array([0.1, 0.2, 0.3, 0.4]), np.array([0.4, 0.2, 0.3, 0.1])
COST = np.abs(np.arange(4.0)[:, None] - np.arange(4.0))


def plain_steps(loss, reg):
    q = START
    for step in range(1000):
        # The gradient sums to zero, so q keeps mass 1. A short step keeps it positive.
        slope = loss(COST, TARGET, q, reg=reg).grad_b
        q = q - min(0.05 / (1 + step / 20), 0.5 / max((slope / q).max(), 1)) * slope
    return q


def adam_steps(loss, reg):
    logits = torch.tensor(np.log(START), requires_grad=True)
    optimiser = torch.optim.Adam([logits], lr=0.05)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.995)
    for _ in range(600):
        optimiser.zero_grad()
        loss(COST, TARGET, logits.softmax(0), reg=reg).value.backward()
        optimiser.step()
        schedule.step()
    return logits.softmax(0).detach().numpy()


def main():
    # The plain value is least for the q that lets each bin spread as the blur prefers, and that is
    # not the target. The divergence subtracts that pull, so it is least at the target for any reg.
    fits = {
        "divergence, reg 0.1, NumPy": plain_steps(fastot.divergence, 0.1),
        "divergence, reg 0.1, Adam": adam_steps(fastot.divergence, 0.1),
        "divergence, reg 2, Adam": adam_steps(fastot.divergence, 2),
        "plain value, reg 2, Adam": adam_steps(fastot.solve, 2),
    }
    print(f"{'target':28}{TARGET}")
    for name, q in fits.items():
        print(f"{name:28}{q.round(3)}")
    return np.array(list(fits.values()))


if __name__ == "__main__":
    main()
