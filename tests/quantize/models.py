"""Small float models, for the tests and the benchmarks."""

import torch
import torch.nn.functional as F
from torch import nn


def conv_block(inputs, outputs, kernel_size=3, stride=1, groups=1, activation=nn.ReLU):
    conv = nn.Conv2d(
        inputs, outputs, kernel_size, stride, kernel_size // 2, groups=groups, bias=False
    )
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation(inplace=True))


def double_conv(inputs, outputs):
    return nn.Sequential(*conv_block(inputs, outputs), *conv_block(outputs, outputs))


class UNet(nn.Module):
    """Halves the image `depth` times, doubling `width` channels each time, and then comes back."""

    def __init__(self, width=16, depth=2, in_channels=3, classes=2):
        super().__init__()
        widths = [width << level for level in range(depth + 1)]
        self.down = nn.ModuleList(map(double_conv, [in_channels, *widths[:-1]], widths))
        self.up = nn.ModuleList(double_conv(3 * w, w) for w in reversed(widths[:-1]))
        self.pool = nn.MaxPool2d(2)
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = self.pool(skips[-1])
        x = self.down[-1](x)
        for block, skip in zip(self.up, reversed(skips), strict=True):
            x = block(torch.cat([skip, F.interpolate(x, size=skip.shape[2:])], dim=1))
        return self.head(x)


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1, self.relu = conv_block(inputs, outputs, 3, stride)
        self.conv2, self.bn2, _ = conv_block(outputs, outputs)
        self.downsample = conv_block(inputs, outputs, 1, stride)[:2] if stride > 1 else None

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class ResNet(nn.Module):
    """A stem, a block of each kind, and a classifier."""

    def __init__(self, width=16, classes=10):
        super().__init__()
        self.stem = conv_block(3, width, 7, 2)
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.blocks = nn.Sequential(Residual(width, width, 1), Residual(width, 2 * width, 2))
        self.average = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(2 * width, classes)

    def forward(self, x):
        x = self.average(self.blocks(self.pool(self.stem(x))))
        return self.fc(x.view(x.size(0), -1))


class Branching(nn.Module):
    """Its forward depends on its input's size."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([conv_block(8, 8), conv_block(8, 8)])
        self.last = nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, x):
        x = self.blocks[0](x)
        return self.last(self.blocks[1](x) if x.shape[2] > 10 else x)


def settled(model, images):
    """Gives each batch norm the statistics of `images`, and a gain and a shift that matter."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d) and module.affine:
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.normal_(module.bias, 0.5, 0.3)
            module.momentum = None
    with torch.no_grad():
        model.train()(images.clone())
    return model.eval()


def shuffled(x, groups):
    batch, channels, height, width = x.size()
    x = x.view(batch, groups, channels // groups, height, width).transpose(1, 2).contiguous()
    return x.view(batch, channels, height, width)


class Modern(nn.Module):
    """Has curves, a gate, a split, a shuffle, a joined norm, layer norms, tokens and Conv1d."""

    def __init__(self):
        super().__init__()
        self.stem = conv_block(3, 32, 3, 2, activation=nn.SiLU)
        self.stem[0].weight.data[0] *= 10
        self.depthwise = nn.Sequential(nn.Conv2d(32, 32, 3, 1, 1, groups=32), nn.Hardswish())
        self.squeeze, self.excite = nn.Conv2d(32, 6, 1), nn.Conv2d(6, 32, 1)
        self.inner = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.PReLU(16))
        self.norm, self.mixer = nn.BatchNorm2d(48), nn.Conv2d(48, 16, 1)
        self.side, self.channel_norm = nn.Conv2d(16, 16, 1), nn.LayerNorm(32)
        self.embed, self.token_norm = nn.Conv2d(32, 16, 4, 4), nn.LayerNorm(16)
        self.mlp = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        self.head = nn.Sequential(nn.Conv1d(16, 24, 3, 2, 1), nn.BatchNorm1d(24), nn.Tanh())

    def forward(self, x):
        x = self.depthwise(self.stem(x))
        x = x * self.excite(F.silu(self.squeeze(x.mean((2, 3), keepdim=True)))).sigmoid()
        first, second = x.chunk(2, 1)
        x = torch.cat([first, second, second + self.inner(second)], 1)
        x = F.interpolate(self.mixer(F.mish(self.norm(x))), scale_factor=2, mode="bilinear")
        x = shuffled(torch.cat([x, F.leaky_relu(self.side(x), 0.2)], 1), 2)
        x = self.channel_norm(F.max_pool2d(x, 2).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        x = self.embed(x).flatten(2).transpose(1, 2)
        x = x + self.mlp(self.token_norm(x))
        return self.head(x.transpose(1, 2)).mean(2)


class Halving(nn.Module):
    """A layer of the user's own, which tracing enters."""

    inplace = True

    def forward(self, x):
        return x.mul_(0.5)


class Varied(nn.Module):
    """Has every kind of 8-bit layer, float code whose bits are the same on any machine, and a part
    that branches on a size. The stored checkpoints and pickles are of this model.
    """

    def __init__(self):
        super().__init__()
        self.stem, self.side = conv_block(3, 8, activation=nn.ReLU6), nn.Conv2d(8, 8, 1, groups=2)
        self.leaky, self.halving, self.branching = nn.LeakyReLU(0.25), Halving(), Branching()
        self.branching.last = nn.Identity()
        self.pool, self.dropout = nn.MaxPool2d(2), nn.Dropout()
        self.head, self.fc = nn.Conv2d(16, 4, 1), nn.Linear(4, 3)

    def forward(self, x):
        x = self.stem(x)
        small = F.pad(F.avg_pool2d(self.pool(x), 2), (0, 1, 1, 0))
        y = self.side(x)
        y += x
        y = self.branching(self.halving(self.leaky(y)))
        x = torch.cat([F.interpolate(small + small, size=x.shape[2:]), y], 1)
        return self.fc(self.dropout(self.head(x).mean((2, 3), keepdim=True).flatten(1)))
