"""Flow matching, with each minibatch of noise paired to its data by exact transport.

Paired paths seldom cross, so the learnt flow is nearly straight and needs few steps to sample.
"""

import torch

import fastot


def ring_of_clusters(count):
    angles = torch.randint(8, (count,)) * torch.pi / 4
    return 4 * torch.stack([angles.cos(), angles.sin()], 1) + 0.2 * torch.randn(count, 2)


def train(paired, steps, batch=128):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(3, 64), torch.nn.SiLU(), torch.nn.Linear(64, 64), torch.nn.SiLU()]
    velocity = torch.nn.Sequential(*layers, torch.nn.Linear(64, 2))
    optimiser = torch.optim.Adam(velocity.parameters(), lr=5e-3)
    for _ in range(steps):
        noise, data, time = torch.randn(batch, 2), ring_of_clusters(batch), torch.rand(batch, 1)
        if paired:
            data = data[fastot.solve_sample(noise, data, reg=0).top_k(1)[0][:, 0]]
        guess = velocity(torch.cat([torch.lerp(noise, data, time), time], 1))
        optimiser.zero_grad()
        (guess - (data - noise)).square().mean().backward()
        optimiser.step()
    return velocity


@torch.no_grad()
def sample(velocity, count=1000, steps=2):
    x = torch.randn(count, 2)
    for step in range(steps):
        x += velocity(torch.cat([x, torch.full((count, 1), step / steps)], 1)) / steps
    return x


def main(steps=2000):
    distances = {}
    for name in "random", "paired":
        points = sample(train(name == "paired", steps))
        distances[name] = fastot.solve_sample(points, ring_of_clusters(1000), reg=0).value.item()
        print(f"Squared distance to the data after two Euler steps, {name}: {distances[name]:.2f}")
    return distances


if __name__ == "__main__":
    main()
