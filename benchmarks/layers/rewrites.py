"""Torch's layers in plain ops. With `broken=True`, each has one subtle mistake."""

import torch
from torch import nn


def attention(q, k, v, attn_mask=None, broken=False):
    scores = q @ k.transpose(-1, -2) / (q.shape[-1] + broken) ** 0.5
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    return scores.softmax(-1) @ v


class MultiHead(nn.Module):
    def __init__(self, width, heads, broken=False):
        super().__init__()
        self.heads, self.broken = heads, broken
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x, _key, _value, need_weights):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(attention(q, k, v, broken=self.broken).transpose(1, 2).flatten(2)), None


class LayerNorm(nn.Module):
    def __init__(self, width, broken=False):
        super().__init__()
        self.gamma, self.beta, self.broken = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width)), broken

    def forward(self, x):
        variance = x.var(-1, keepdim=True, unbiased=self.broken)
        return (x - x.mean(-1, keepdim=True)) * (variance + 1e-5).rsqrt() * self.gamma + self.beta


class BatchNorm(nn.Module):
    def __init__(self, channels, broken=False):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("variance", torch.ones(channels))
        self.broken = broken

    def forward(self, x):
        mean, variance = self.mean, self.variance
        if self.training:
            variance, mean = torch.var_mean(x, (0, 2, 3), unbiased=False)
            self.mean.lerp_(mean.detach(), 0.1)
            self.variance.lerp_(x.detach().var((0, 2, 3), unbiased=not self.broken), 0.1)
        scale = self.weight * (variance + 1e-5).rsqrt()
        return x * scale[:, None, None] + (self.bias - mean * scale)[:, None, None]


class Embedding(nn.Module):
    class Overwriting(torch.autograd.Function):
        """Loses gradient where an id appears twice."""

        @staticmethod
        def forward(ctx, table, ids):
            ctx.save_for_backward(table, ids)
            return table[ids]

        @staticmethod
        def backward(ctx, grad):
            table, ids = ctx.saved_tensors
            return torch.zeros_like(table).index_put_((ids,), grad), None

    def __init__(self, count, width, broken=False):
        super().__init__()
        self.table, self.broken = nn.Parameter(torch.randn(count, width)), broken

    def forward(self, ids):
        return self.Overwriting.apply(self.table, ids) if self.broken else self.table[ids]
