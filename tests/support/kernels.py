"""Small functions to compile."""

import torch
from torch import nn


def pointwise(x):
    return torch.sin(x) * 2 + 1


def two_kernels(x, y):
    return torch.softmax(x, -1), torch.cos(y) + 3


def matmul_relu(a, b):
    return torch.relu(a @ b)


def saves_a_product(x):
    """Its backward graph overwrites the product."""
    return (x @ x).sin()


def with_graph_break(x):
    y = torch.tanh(x) + 1
    torch._dynamo.graph_break()
    return torch.exp(-y).sum(-1)


class Sine(nn.Module):
    def forward(self, x):
        return pointwise(x)


class _MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.LayerNorm(128), nn.Linear(128, 8))

    def forward(self, x):
        return self.layers(x)


def mlp(device="cpu"):
    torch.manual_seed(0)
    return _MLP().to(device)


def gradients(model, x):
    model.zero_grad()
    model(x).square().sum().backward()
    return [weight.grad.clone() for weight in model.parameters()]
