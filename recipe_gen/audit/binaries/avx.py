"""Counts the AVX instructions in x86-64 code.

Decoding all of a library is slow, so it is done only once a search for bytes has found a reason.
"""

import collections
import functools
import itertools
import mmap
import operator
import re
from collections.abc import Callable, Iterator, Sequence

import iced_x86

Bytes = mmap.mmap | bytes
_FEATURES = {value: name for name, value in vars(iced_x86.CpuidFeature).items() if name.isupper()}
_MAX_INSTRUCTION_SIZE = 15
_BLOCK = 2**22  # bytes that one decoder takes
_BATCH = 64  # instructions that are decoded without a step through Python
# A decoder that starts anywhere falls into step within a few instructions. It starts so many bytes
# before a candidate: first a few, which is quick, and then enough to be sure.
_LEAD_INS = (32, 1024)

_XGETBV = re.compile(b"\x0f\x01\xd0")
_CPUID = re.compile(b"\x0f\xa2")
# The prefixes of two, three and four bytes, with the opcodes or opcode maps that each can select.
# The look-behinds leave out the commonest plain instructions that name a register with that byte.
_VEX2 = (
    rb"\xc5(?=.[\x10-\x17\x28-\x2f\x41-\x7f\x90-\x99\xae\xc2-\xc6\xd0-\xfe])"
    rb"(?<![\x41\x48\x49][\x83\x89]\xc5)"
)
_VEX3 = (
    rb"\xc4(?=[\x01-\x03\x21-\x23\x41-\x43\x61-\x63\x81-\x83\xa1-\xa3\xc1-\xc3\xe1-\xe3])"
    rb"(?<![\x41\x48\x49][\x83\x89]\xc4)"
)
_EVEX = rb"\x62(?=[%s][%s])" % (
    re.escape(bytes(byte for byte in range(256) if byte & 15 in (1, 2, 3, 5, 6))),
    re.escape(bytes(byte for byte in range(256) if byte & 4)),
)
_AVX_PREFIXES = [re.compile(pattern, re.DOTALL) for pattern in (_VEX2, _VEX3, _EVEX)]


@functools.cache
def _avx_feature(opcode: int) -> str | None:
    instruction = iced_x86.Instruction()
    instruction.code = opcode  # type: ignore[assignment]
    names = [_FEATURES[feature] for feature in instruction.cpuid_features()]
    if any(name.startswith("AVX512") for name in names):
        return "AVX-512"
    return next((name for name in names if name in ("AVX", "AVX2", "FMA", "F16C")), None)


def _is_avx(opcode: int) -> bool:
    return _avx_feature(opcode) is not None


def _opcode_at(data: Bytes, offset: int, start: int) -> int:
    """The opcode of the instruction that holds this byte, for a decoder that begins at `start`."""
    decoder = iced_x86.Decoder(64, data[start : offset + _MAX_INSTRUCTION_SIZE], ip=start)
    for instruction in decoder:
        if instruction.next_ip > offset:
            return instruction.code
    return iced_x86.Code.INVALID


def _has_instruction(
    data: Bytes,
    sections: Sequence[range],
    first_bytes: re.Pattern[bytes],
    is_wanted: Callable[[int], bool],
) -> bool:
    """Decodes only around the places where `first_bytes` matches."""
    for section in sections:
        for match in first_bytes.finditer(data, section.start, section.stop):
            offset = match.start()
            starts = (max(section.start, offset - lead_in) for lead_in in _LEAD_INS)
            if all(is_wanted(_opcode_at(data, offset, start)) for start in starts):
                return True
    return False


def _opcode_batches(data: Bytes, section: range) -> Iterator[Iterator[int]]:
    get_opcode = operator.attrgetter("code")
    offset = section.start
    while offset < section.stop:
        block = data[offset : min(offset + _BLOCK, section.stop)]
        decoder = iced_x86.Decoder(64, block)
        limit = len(block)
        if len(block) == _BLOCK:  # instructions near its end wait for the next block
            limit -= _MAX_INSTRUCTION_SIZE * _BATCH
        while decoder.position < limit:
            yield map(get_opcode, itertools.islice(decoder, _BATCH))
        offset += decoder.position


def _count_by_feature(data: Bytes, sections: Sequence[range]) -> dict[str, int]:
    opcodes: collections.Counter[int] = collections.Counter()
    for section in sections:
        opcodes.update(itertools.chain.from_iterable(_opcode_batches(data, section)))
    features: collections.Counter[str] = collections.Counter()
    for opcode, count in opcodes.items():
        if feature := _avx_feature(opcode):
            features[feature] += count
    return dict(sorted(features.items()))


def count_undispatched(data: Bytes, sections: Sequence[range], has_cudart: bool) -> dict[str, int]:
    """AVX instructions by feature, or none if the code asks the processor what it has."""
    if _has_instruction(data, sections, _XGETBV, lambda opcode: opcode == iced_x86.Code.XGETBV):
        return {}
    if not any(_has_instruction(data, sections, prefix, _is_avx) for prefix in _AVX_PREFIXES):
        return {}
    # The static CUDA runtime has a cpuid of its own. xgetbv is what a test for AVX must also run.
    if not has_cudart and _has_instruction(
        data, sections, _CPUID, lambda opcode: opcode == iced_x86.Code.CPUID
    ):
        return {}
    return _count_by_feature(data, sections)
