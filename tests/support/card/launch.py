"""One launch of a kernel: its grid, and the memory that its arguments let it reach."""

import ctypes
from functools import lru_cache

import numpy as np

from tests.support.card.faults import CardFault

# A kernel's pointers are not real addresses. Each storage lies alone in the middle of a range of this many bits, so a
# pointer that has strayed still tells which storage it came from.
_RANGE_BITS = 48


def pointer_to(storage_number, offset):
    return (2 * storage_number + 1 << _RANGE_BITS - 1) + offset


class Launch:
    def __init__(self, name, grid, storages, pdl):
        """`storages` holds the address and the size of each. A `pdl` launch starts before the last has ended."""
        self.name, self.grid, self._storages = name, grid, storages
        self.waited = np.full(np.prod(grid), not pdl)  # by program
        self.read, self.written, self.read_early = set(), set(), set()  # storages, by address
        self._waiting = pdl

    def wait(self, programs):
        self.waited[programs] = True
        self._waiting = not self.waited.all()

    def finish(self):
        if not self.waited.all():
            raise CardFault(f"a program of {self.name} ends without waiting for the kernel before")

    def load(self, programs, pointers, dtype):
        parts = self._locate(programs, pointers, dtype, writes=False)
        if len(parts) == 1:
            return parts[0][1].take(parts[0][2])
        loaded = np.empty(pointers.shape, dtype)
        for chosen, memory, places in parts:
            loaded[chosen] = memory.take(places)
        return loaded

    def store(self, programs, pointers, values):
        for chosen, memory, places in self._locate(programs, pointers, values.dtype, writes=True):
            memory[places] = values[chosen]

    def _locate(self, programs, pointers, dtype, writes, chosen=...):
        """For each storage: which of the pointers are into it, an array over it, and their places in that."""
        if not pointers.size:
            return []
        lowest, highest = int(pointers.min()), int(pointers.max())
        if (number := lowest >> _RANGE_BITS) != highest >> _RANGE_BITS:
            owners = pointers >> _RANGE_BITS
            choices = (owners == each for each in np.unique(owners))
            return [self._locate(programs, pointers[each], dtype, writes, each)[0] for each in choices]
        (address, size), start = self._storages[number], pointer_to(number, 0)
        if lowest < start or highest + dtype.itemsize > start + size:
            raise CardFault(
                f"{self.name} {'writes' if writes else 'reads'} from byte {lowest - start} to byte {highest - start} "
                f"of a storage of {size}, which on a card is an illegal memory access"
            )
        if lowest % dtype.itemsize:
            raise CardFault(f"{self.name} uses a misaligned address")
        (self.written if writes else self.read).add(address)
        if self._waiting and not self.waited[programs].all():
            if writes:
                raise CardFault(f"{self.name} writes before it has waited for the kernel before")
            self.read_early.add(address)
        places = (pointers - start) >> (dtype.itemsize.bit_length() - 1)
        return [(chosen, _array(address, size // dtype.itemsize, dtype), places)]


@lru_cache(1024)
def _array(address, length, dtype):
    return np.frombuffer((ctypes.c_byte * (length * dtype.itemsize)).from_address(address), dtype)
