"""Random streams that follow torch's seeds and saved states, whatever the device.

Each random operator takes one key from a Mersenne Twister on the CPU. Its elements are then the
outputs of SplitMix64 from that key, by their logical position.
"""

import torch

from accuracy_kit_kernels import splitmix
from accuracy_kit_kernels.dispatch import unintercepted
from accuracy_kit_kernels.pointwise import Counter, Value, elementary
from accuracy_kit_kernels.pointwise.tracing import to_float

_OFFSET_UNIT = 4  # CUDA accepts only multiples
_MOST_STAND_INS = 64
_stand_ins: dict[tuple[int, int], torch.Generator] = {}


@unintercepted
def next_key(generator: torch.Generator | None = None) -> int:
    """The default is the CPU's generator on every device, so that a script draws alike wherever its tensors are."""
    if generator is None or generator.device.type == "cpu":
        return _draw(generator or torch.default_generator, 1)
    # A GPU's generator is a seed and an offset. It counts the keys, and a CPU's with that seed makes them.
    seed, drawn = generator.initial_seed(), generator.get_offset() // _OFFSET_UNIT
    stand_in = _stand_ins.pop((seed, drawn), None)
    count = 1 if stand_in else drawn + 1
    stand_in = stand_in or torch.Generator().manual_seed(seed)
    _stand_ins[seed, drawn + 1] = stand_in
    if len(_stand_ins) > _MOST_STAND_INS:
        del _stand_ins[next(iter(_stand_ins))]
    generator.set_offset((drawn + 1) * _OFFSET_UNIT)
    return _draw(stand_in, count)


@unintercepted
def position() -> int:
    """Tell where the default stream stands, by the key that it will give next."""
    return _draw(torch.default_generator.clone_state(), 1)


def _draw(generator: torch.Generator, count: int) -> int:
    key = int(torch.empty(count, dtype=torch.int64, device="cpu").random_(generator=generator)[-1])
    return splitmix.signed(key ^ generator.initial_seed())  # the Twister reads only a seed's lower half


def noise(key: int, first: int = 0) -> Counter:
    """Make the operand that gives a formula SplitMix64's states, from position `first` on."""
    return Counter(splitmix.signed(key + (first + 1) * splitmix.INCREMENT), splitmix.signed(splitmix.INCREMENT))


def fraction(state: Value, shift: int, width: int) -> Value:
    """Turn some bits of the output into a number in [0, 1)."""
    return to_float((elementary.scrambled(state) >> shift) & (2**width - 1)) * 2.0**-width


def uniform(state: Value) -> Value:
    return fraction(state, 11, 53)
