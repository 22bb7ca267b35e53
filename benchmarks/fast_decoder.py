"""A decoder in the style of gpt-fast: plain modules, a static KV cache, and flex attention for one token."""

import torch
from torch import nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

_BLOCK = 128
_HEAD = 128


def _rotated(x, angles):
    even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = angles.unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).type_as(x)


class _Layer(nn.Module):
    def __init__(self, width, ffn, length):
        super().__init__()
        self.attention_norm, self.ffn_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.gate, self.up = nn.Linear(width, ffn, bias=False), nn.Linear(width, ffn, bias=False)
        self.down = nn.Linear(ffn, width, bias=False)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.randn(1, width // _HEAD, length, _HEAD))

    def forward(self, x, position, angles, mask):
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, _HEAD))
        q, k, v = (it.transpose(1, 2) for it in heads.unbind(2))
        self.keys[:, :, position], self.values[:, :, position] = _rotated(k, angles), v
        attended = flex_attention(_rotated(q, angles), self.keys, self.values, block_mask=mask)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.ffn_norm(x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    """By default it has the sizes of Llama 2 7B."""

    def __init__(self, layers=32, width=4096, ffn=11008, vocabulary=32000, length=1024):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(vocabulary, width), nn.RMSNorm(width, 1e-5)
        self.layers = nn.ModuleList(_Layer(width, ffn, length) for _ in range(layers))
        self.head, self.length = nn.Linear(width, vocabulary, bias=False), length
        turns = torch.outer(torch.arange(length), 10000 ** -(torch.arange(0, _HEAD, 2) / _HEAD))
        self.register_buffer("angles", torch.stack([turns.cos(), turns.sin()], -1))

    def forward(self, token, position):
        blocks = torch.arange(self.length // _BLOCK, dtype=torch.int32, device=token.device)
        offset = position.view(())
        mask = BlockMask.from_kv_blocks(
            (position // _BLOCK + 1).int().view(1, 1, 1),
            blocks.view(1, 1, 1, -1),
            BLOCK_SIZE=_BLOCK,
            mask_mod=lambda batch, head, query, key: key <= query + offset,
            seq_lengths=(1, self.length),
            compute_q_blocks=False,
        )
        x, angles = self.embedding(token), self.angles[position]
        for layer in self.layers:
            x = layer(x, position, angles, mask)
        return self.head(self.norm(x))
