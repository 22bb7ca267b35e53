"""A model in the style of the nanoGPT speedruns. It needs a GPU with FP8.

It has flex attention within documents, skips between its halves, a head whose matmuls are FP8 custom
operators, and an optimizer that orthogonalizes its updates with an autotuned Triton kernel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

END_OF_TEXT = 0
_BLOCK = 128
_HEAD = 128
_WINDOW_BLOCKS = 8
_SCALES = {"x": 2**-4, "weight": 2**-9, "gradient": 2**-19}


def _fp8_matmul(left, right, left_is, right_is):
    """``right`` must be column-major."""
    scales = (left.new_full((), _SCALES[it], dtype=torch.float32) for it in (left_is, right_is))
    return torch._scaled_mm(left, right, *scales, out_dtype=torch.bfloat16)


@torch.library.custom_op("speedrun::linear", mutates_args=())
def _linear(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x8 = (x / _SCALES["x"]).to(torch.float8_e4m3fn)
    weight8 = (weight / _SCALES["weight"]).to(torch.float8_e4m3fn)
    return _fp8_matmul(x8, weight8.T, "x", "weight"), x8, weight8


@_linear.register_fake
def _(x, weight):
    return x @ weight.T, x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn)


@torch.library.custom_op("speedrun::linear_backward", mutates_args=())
def _linear_backward(gradient: Tensor, x8: Tensor, weight8: Tensor) -> tuple[Tensor, Tensor]:
    gradient8 = (gradient / _SCALES["gradient"]).to(torch.float8_e5m2).contiguous()
    return (
        _fp8_matmul(gradient8, weight8.T.contiguous().T, "gradient", "weight"),
        _fp8_matmul(gradient8.T.contiguous(), x8.T.contiguous().T, "gradient", "x"),
    )


@_linear_backward.register_fake
def _(gradient, x8, weight8):
    return gradient.new_empty(x8.shape), gradient.new_empty(weight8.shape)


def _save_fp8(ctx, inputs, output):
    ctx.save_for_backward(*output[1:])
    ctx.set_materialize_grads(False)


_linear.register_autograd(
    lambda ctx, gradient, *_: _linear_backward(gradient, *ctx.saved_tensors), setup_context=_save_fp8
)


@triton.autotune(
    [
        triton.Config({"TILE": tile, "DEPTH": depth}, num_warps=warps, num_stages=3)
        for tile in (64, 128)
        for depth in (32, 64)
        for warps in (4, 8)
    ],
    key=["rows", "columns"],
)
@triton.jit
def _gram_kernel(x, out, rows, columns, TILE: tl.constexpr, DEPTH: tl.constexpr):
    """Each program above the diagonal writes its tile and that tile's mirror image."""
    if tl.program_id(0) <= tl.program_id(1):
        down = tl.program_id(0) * TILE + tl.arange(0, TILE)
        across = tl.program_id(1) * TILE + tl.arange(0, TILE)
        total = tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, columns, DEPTH):
            inner = start + tl.arange(0, DEPTH)
            left = tl.load(x + down[:, None] * columns + inner[None, :])
            right = tl.load(x + across[None, :] * columns + inner[:, None])
            total = tl.dot(left, right, total)
        tl.store(out + down[:, None] * rows + across[None, :], total)
        tl.store(out + across[None, :] * rows + down[:, None], total)


def _gram(x):
    """``x @ x.T``, for sizes that are multiples of 128."""
    rows, columns = x.shape
    out = x.new_empty(rows, rows)
    _gram_kernel[lambda meta: (rows // meta["TILE"], rows // meta["TILE"])](
        x.contiguous(), out, rows, columns
    )
    return out


def muon(weight, gradient, momentum, rate):
    """Five Newton-Schulz iterations bring the update's singular values near 1."""
    momentum.lerp_(gradient, 0.05)
    x = gradient.lerp(momentum, 0.95)
    x = (x.T if (is_tall := x.size(0) > x.size(1)) else x) / (x.norm() + 1e-7)
    for _ in range(5):
        square = _gram(x)
        x = 3.4445 * x + (2.0315 * _gram(square) - 4.775 * square) @ x
    weight.sub_(rate * (x.T if is_tall else x))


def _norm(x):
    return nn.functional.rms_norm(x, x.shape[-1:])


def _rotated(x, turns):
    first, second = x.float().chunk(2, -1)
    cos, sin = turns.cos(), turns.sin()
    return torch.cat([first * cos + second * sin, second * cos - first * sin], -1).type_as(x)


def _document_mask(tokens):
    """A block is visited if it is in the window and may share a document with the query's."""
    documents = (tokens == END_OF_TEXT).cumsum(0)
    first, last = documents[::_BLOCK], documents[_BLOCK - 1 :: _BLOCK]
    blocks = torch.arange(len(first), device=tokens.device)
    behind = blocks[:, None] - blocks
    is_visited = (behind >= 0) & (behind < _WINDOW_BLOCKS) & (first[:, None] <= last)
    return BlockMask.from_kv_blocks(
        is_visited.sum(-1, dtype=torch.int32)[None, None],
        is_visited.int().argsort(dim=-1, descending=True, stable=True).int()[None, None],
        BLOCK_SIZE=_BLOCK,
        mask_mod=lambda batch, head, query, key: (query >= key) & (documents[query] == documents[key]),
    )


class _Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.mix = nn.Parameter(torch.tensor([1.0, 0.1]))

    def forward(self, x, embedded, turns, mask):
        x = self.mix[0] * x + self.mix[1] * embedded
        q, k, v = (it.transpose(1, 2) for it in self.qkv(_norm(x)).unflatten(-1, (3, -1, _HEAD)).unbind(2))
        attended = flex_attention(_rotated(_norm(q), turns), _rotated(_norm(k), turns), v, block_mask=mask)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(self.up(_norm(x)).relu().square())


class Speedrun(nn.Module):
    def __init__(self, layers=12, width=768, vocabulary=50304):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
        self.layers = nn.ModuleList(_Layer(width) for _ in range(layers))
        self.skips = nn.Parameter(torch.ones(layers // 2))
        self.register_buffer("rate", torch.zeros(()))  # At 0, every step has the same weights to compare on.
        self._momenta = {}

    def forward(self, input_ids, labels):
        tokens = input_ids[0]
        speeds = 1024 ** -torch.linspace(0, 1, _HEAD // 2, device=tokens.device)
        turns = torch.outer(torch.arange(len(tokens), device=tokens.device), speeds)
        x = embedded = _norm(self.embedding(input_ids))
        mask, earlier, half = _document_mask(tokens), [], len(self.skips)
        for number, layer in enumerate(self.layers):
            if number >= half:
                x = x + self.skips[number - half] * earlier.pop()
            x = layer(x, embedded, turns, mask)
            earlier += [x] if number < half else []
        logits = 30 * (_linear(_norm(x)[0], self.head.weight)[0].float() / 7.5).sigmoid()
        return logits[-1].detach(), nn.functional.cross_entropy(logits, labels[0])

    @torch.no_grad()
    def update(self, optimizer):
        """``optimizer`` is ``muon``, compiled or not."""
        for weight in (it for it in self.layers.parameters() if it.dim() == 2):
            if weight not in self._momenta:
                self._momenta[weight] = torch.zeros_like(weight)
            optimizer(weight, weight.grad, self._momenta[weight], self.rate)
