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

Code = mmap.mmap | bytes
_CODE = operator.attrgetter("code")
_FEATURES = {value: name for name, value in vars(iced_x86.CpuidFeature).items() if name.isupper()}
_BLOCK, _BATCH, _LONGEST = 2**22, 64, 15
# A decoder that starts anywhere falls into step within a few instructions. These are the bytes of
# its run-up to a place: a quick one, and a sure one for what passes that.
_RUN_UPS = (32, 1024)
_XGETBV, _CPUID = re.compile(b"\x0f\x01\xd0"), re.compile(b"\x0f\xa2")
# The prefixes of two, three and four bytes, with the opcodes or opcode maps that each can select.
_PREFIXES = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"\xc5(?=.[\x10-\x17\x28-\x2f\x41-\x7f\x90-\x99\xae\xc2-\xc6\xd0-\xfe])"
        # Not the commonest plain instructions that name rbp or r13 with this byte.
        rb"(?<![\x41\x48\x49][\x83\x89]\xc5)",
        rb"\xc4(?=[\x01-\x03\x21-\x23\x41-\x43\x61-\x63\x81-\x83\xa1-\xa3\xc1-\xc3\xe1-\xe3])"
        rb"(?<![\x41\x48\x49][\x83\x89]\xc4)",
        rb"\x62(?=[%s][%s])"
        % (
            re.escape(bytes(byte for byte in range(256) if byte & 15 in (1, 2, 3, 5, 6))),
            re.escape(bytes(byte for byte in range(256) if byte & 4)),
        ),
    )
]


@functools.cache
def _feature(code: int) -> str | None:
    instruction = iced_x86.Instruction()
    instruction.code = code  # type: ignore[assignment]
    names = [_FEATURES[feature] for feature in instruction.cpuid_features()]
    if any(name.startswith("AVX512") for name in names):
        return "AVX-512"
    return next((name for name in names if name in ("AVX", "AVX2", "FMA", "F16C")), None)


def _instruction(data: Code, start: int, at: int) -> int:
    """The instruction that holds the byte `at`, for a decoder that begins at `start`."""
    for instruction in iced_x86.Decoder(64, data[start : at + _LONGEST], ip=start):
        if instruction.next_ip > at:
            return instruction.code
    return iced_x86.Code.INVALID


def _holds(
    data: Code, sections: Sequence[range], start: re.Pattern[bytes], fits: Callable[[int], object]
) -> bool:
    """Whether an instruction that `fits` is at one of the places where `start` matches."""
    for section in sections:
        for match in start.finditer(data, section.start, section.stop):
            at = match.start()
            if all(fits(_instruction(data, max(section.start, at - n), at)) for n in _RUN_UPS):
                return True
    return False


def _codes(data: Code, section: range) -> Iterator[Iterator[int]]:
    """Every instruction, in batches."""
    at = section.start
    while at < section.stop:
        block = data[at : min(at + _BLOCK, section.stop)]
        decoder = iced_x86.Decoder(64, block)
        # Instructions near a block's end wait for the next block.
        limit = len(block) - (_LONGEST * _BATCH if len(block) == _BLOCK else 0)
        while decoder.position < limit:
            yield map(_CODE, itertools.islice(decoder, _BATCH))
        at += decoder.position


def undispatched(data: Code, sections: Sequence[range], has_cudart: bool) -> dict[str, int]:
    """Instructions by feature, or none if the code asks the processor."""
    if _holds(data, sections, _XGETBV, lambda code: code == iced_x86.Code.XGETBV):
        return {}
    if not any(_holds(data, sections, prefix, _feature) for prefix in _PREFIXES):
        return {}
    # The static CUDA runtime has a cpuid of its own. xgetbv is what a test for AVX must also run.
    if not has_cudart and _holds(data, sections, _CPUID, lambda code: code == iced_x86.Code.CPUID):
        return {}
    batches = (batch for section in sections for batch in _codes(data, section))
    features: collections.Counter[str] = collections.Counter()
    for code, count in collections.Counter(itertools.chain.from_iterable(batches)).items():
        if feature := _feature(code):
            features[feature] += count
    return dict(sorted(features.items()))
