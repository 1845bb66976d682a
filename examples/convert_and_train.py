"""Put a PyTorch model on convsmith's kernels, and train it to sharpen images."""

import torch
from torch import nn

import convsmith.torch

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 3, padding=1))
model = convsmith.torch.convert(model)
print(convsmith.torch.summary(model))

optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
for _ in range(100):
    sharp = torch.randn(8, 3, 32, 32)
    blurred = (sharp + nn.functional.avg_pool2d(sharp, 3, stride=1, padding=1)) / 2
    loss = nn.functional.mse_loss(model(blurred), sharp)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
assert losses[-1] < losses[0] / 10
