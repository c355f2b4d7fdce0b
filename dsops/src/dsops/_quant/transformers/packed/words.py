"""Unsigned fields of 4 or 8 bits along the last dimension of int32 words, lowest bits first."""

import torch
from torch import Tensor
from torch.nn import functional


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """The fields, as uint8."""
    octets = words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)
    if bits == 8:
        return octets
    return torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def pack_words(fields: Tensor, bits: int) -> Tensor:
    """The last word of a row is filled with zeros."""
    octets = functional.pad(fields, (0, -fields.shape[-1] % (32 // bits)))
    if bits == 4:
        octets = octets[..., ::2] | (octets[..., 1::2] << 4)
    return octets.contiguous().view(-1).view(torch.int32).view(*fields.shape[:-1], -1)


def to_signed(fields: Tensor, bits: int) -> Tensor:
    """As int8, in which the middle of the range is 0."""
    return (fields - (1 << (bits - 1))).view(torch.int8)


def to_unsigned(codes: Tensor, bits: int) -> Tensor:
    return codes.view(torch.uint8) + (1 << (bits - 1))
