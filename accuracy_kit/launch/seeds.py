"""Seed the global generators of a script that does not, as repeatably as a seed and as unusually as none.

A common seed such as 0 would hide that a script lost its own. A seed that processes share would hide that they never
agree on their weights, and give them one batch. Whatever the script seeds itself comes later, and wins.
"""

import hashlib
import random
import sys
from types import ModuleType
from typing import Any

from accuracy_kit import patching
from accuracy_kit.launch import identity

_TWISTER_WORDS = 624
_MOST_TWISTS = 2000
"""How far Python's stream is followed to recognise it, which is over a million draws."""


class _Python:
    def __init__(self, module: ModuleType, seed: int) -> None:
        self._module, self._seed = module, seed
        module.seed(seed)

    def state(self) -> Any:
        return self._module.getstate()[1]

    def is_ours(self) -> bool:
        """It keeps no seed, so its state is looked for along our stream."""
        twin, words = random.Random(self._seed), self.state()[:_TWISTER_WORDS]
        for _ in range(_MOST_TWISTS):
            if twin.getstate()[1][:_TWISTER_WORDS] == words:
                return True
            twin.getrandbits(32 * _TWISTER_WORDS)
        return False


class _NumPy:
    def __init__(self, module: ModuleType, seed: int) -> None:
        self._module, self._seed, self._bits = module, seed, module.MT19937(seed)
        module.set_bit_generator(self._bits)

    def state(self) -> Any:
        state = self._bits.state["state"]
        return state["key"].tobytes(), state["pos"]

    def is_ours(self) -> bool:
        """A seed of the script's takes our sequence away."""
        return getattr(self._module.get_bit_generator().seed_seq, "entropy", None) == self._seed


class _Torch:
    def __init__(self, module: ModuleType, seed: int) -> None:
        self._module, self._seed = module, seed
        module.manual_seed(seed)
        self._for_cuda = module.cuda._lazy_seed_tracker.get_calls()[:]

    def state(self) -> Any:
        return self._module.get_rng_state().numpy().tobytes()

    def is_ours(self) -> bool:
        return bool(self._module.initial_seed() == self._seed)

    def seed_cuda(self, seed: int) -> None:
        """A fork makes CUDA's generators anew, unless a seed awaits them."""
        cuda = self._module.cuda
        if cuda._lazy_seed_tracker.get_calls() == self._for_cuda:
            cuda.manual_seed_all(seed)
            self._for_cuda = cuda._lazy_seed_tracker.get_calls()[:]


_Generator = _Python | _NumPy | _Torch
_KINDS: dict[str, tuple[str, type[_Generator]]] = {
    "python": ("random", _Python),
    "numpy": ("numpy.random", _NumPy),
    "torch": ("torch", _Torch),
}
_seeded: dict[str, _Generator] = {}
"""Those that have had our seed. Each `is_ours` as long as the script leaves it unseeded."""
_fresh_states: dict[str, Any] = {}


def seed_generators(base: int) -> None:
    """Each as it is imported, which is before the script can seed it. `base` is the profile's `seed`."""

    def seed_for(kind: str) -> int:
        mixed = hashlib.blake2b(f"{base} {identity.name()} {kind}".encode(errors="replace"), digest_size=4)
        return int.from_bytes(mixed.digest()) >> 1 | 1 << 30

    def seed(kind: str) -> None:
        module, generator = _KINDS[kind]
        _seeded[kind] = generator(sys.modules[module], seed_for(kind))
        _fresh_states[kind] = _seeded[kind].state()

    def on_new_name(is_fork: bool) -> None:
        if not is_fork:
            for kind in [kind for kind, generator in _seeded.items() if generator.is_ours()]:
                seed(kind)
            return
        # A fork inherits NumPy's and torch's states with or without us, which is a bug that must stay visible.
        seed("python")
        if isinstance(of_torch := _seeded.get("torch"), _Torch):
            of_torch.seed_cuda(seed_for("cuda"))

    identity.take_on(on_new_name)
    for kind, (module, _) in _KINDS.items():
        patching.once_imported(module, lambda _, kind=kind: seed(kind))  # type: ignore[misc]


def relied_on() -> set[str]:
    """The generators that this process has drawn from, and that have no seed but ours."""
    found = {kind for kind, seeded in _seeded.items() if seeded.state() != _fresh_states[kind] and seeded.is_ours()}
    torch: Any = sys.modules.get("torch")
    if "torch" in _seeded and torch.cuda.is_initialized() and _seeded["torch"].is_ours():
        found |= {"torch"} if torch.cuda.default_generators[torch.cuda.current_device()].get_offset() else set()
    return found
