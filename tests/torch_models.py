"""Modules for the PyTorch tests. They are here so that pickle finds them, and folding their source."""

import torch
from torch import nn
from torch.nn import functional


class Standardized(nn.Conv2d):
    def forward(self, x):
        return functional.conv2d(x, weight=self.weight / self.weight.std(), bias=self.bias, padding=1) * 2


class Block(nn.Module):
    """Subclasses call these three in every way. `folded` is how many of the last two may be folded."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()
        self.absent, self.same, self.last = None, nn.Identity(), 0
        for tensor in (self.norm.running_mean, self.norm.running_var, self.norm.weight, self.norm.bias):
            nn.init.uniform_(tensor, 0.5, 2)


class Nested(Block):
    folded = 2

    def forward(self, x):
        return self.act(self.act(self.same(self.norm(self.conv(x)))) - x)


class Stepwise(Block):
    folded = 2

    def forward(self, x):
        y = self.conv(x)
        if self.absent is not None:
            y = self.absent(y)
        if self.norm is not None:
            y = self.norm(y)
        z = self.act(y)
        return z + x


class OptionalArgument(Block):
    folded = 1

    def forward(self, x, skip=None):
        y = self.norm(self.conv(x))
        if skip is None:
            y = y + x
        return self.act(y)


class Tapped(Block):
    folded = 0

    def forward(self, x):
        y = self.conv(x)
        z = self.norm(y)
        return self.act(z) + y


class Stateful(Block):
    folded = 0

    def forward(self, x):
        y = self.conv(x)
        before, self.last = self.last, y
        return self.act(self.norm(y)) + before


class TwoWays(Block):
    folded = 2

    def forward(self, x):
        return self.act(self.conv(x)) if x.sum() > 1e9 else self.conv(x) - self.act(self.norm(self.conv(x)))


class Finally(Block):
    folded = 0

    def forward(self, x):
        try:
            y = self.conv(x)
            return self.act(y)
        finally:
            self.last = y


class Walrus(Block):
    folded = 0

    def forward(self, x):
        return self.act(y := self.conv(x)) + y


BLOCKS = Block.__subclasses__()


def stack():
    torch.manual_seed(0)
    last = nn.ConvTranspose2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.LeakyReLU()
    return nn.Sequential(Stepwise(), Stateful(), *last)
