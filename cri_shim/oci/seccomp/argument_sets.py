"""Set operations on the values of system call arguments.

A rule can compare each argument only once, so a combination of conditions is computed as a set and
then converted back to alternative rules.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from cri_shim.oci.spec import SeccompArgument

MAX_VALUE = (1 << 64) - 1
_ARGUMENT_COUNT = 6


class ValueSet(NamedTuple):
    """The values from `low` to `high`, inclusive, for which `value & mask == bits`."""

    low: int = 0
    high: int = MAX_VALUE
    mask: int = 0
    bits: int = 0

    def intersect(self, other: ValueSet) -> ValueSet | None:
        """Return the values that are also in `other`, or None if the two are clearly disjoint."""
        low = max(self.low, other.low)
        high = min(self.high, other.high)
        if low > high or (self.bits ^ other.bits) & self.mask & other.mask:
            return None
        mask = self.mask | other.mask
        bits = self.bits | other.bits
        if low == high:
            return ValueSet(low, high) if low & mask == bits else None
        return ValueSet(low, high, mask, bits)

    def iterate_complement(self) -> Iterator[ValueSet]:
        """Yield disjoint sets that together have all other values."""
        if self.low > 0:
            yield ValueSet(high=self.low - 1)
        if self.high < MAX_VALUE:
            yield ValueSet(low=self.high + 1)
        mask = 0
        while remaining_bits := self.mask & ~mask:
            bit = remaining_bits & -remaining_bits
            mask |= bit
            yield ValueSet(self.low, self.high, mask, (self.bits & mask) ^ bit)

    def iterate_comparisons(self, index: int, *, use_ranges: bool) -> Iterator[SeccompArgument]:
        """Yield comparisons of the argument `index` that together match exactly these values.

        Without `use_ranges`, they are all equalities, masked or not.
        """
        if use_ranges and not self.mask and self.low < self.high:
            if self.low == 0:
                yield SeccompArgument(index, "SCMP_CMP_LE", self.high)
                return
            if self.high == MAX_VALUE:
                yield SeccompArgument(index, "SCMP_CMP_GT", self.low - 1)
                return
        start = self.low
        while start <= self.high:  # Split the range into aligned blocks, each a power of two.
            size = 1 << ((self.high - start + 1).bit_length() - 1)
            size = min(size, start & -start or size)
            block_mask = MAX_VALUE & -size
            if not (start ^ self.bits) & block_mask & self.mask:
                mask = block_mask | self.mask
                if mask == MAX_VALUE:
                    yield SeccompArgument(index, "SCMP_CMP_EQ", start | self.bits)
                else:
                    yield SeccompArgument(index, "SCMP_CMP_MASKED_EQ", mask, start | self.bits)
            start += size


type Region = tuple[ValueSet, ...]
"""The calls whose every argument is in the set at its index."""

_ALL_VALUES = ValueSet()
ALL_CALLS: Region = (_ALL_VALUES,) * _ARGUMENT_COUNT


def parse_conditions(conditions: list[SeccompArgument]) -> list[Region]:
    """Return the regions that a rule with `conditions` matches."""
    if len({condition.index for condition in conditions}) < len(conditions):
        # If an index is repeated, runc and crun make each condition a rule of its own.
        return [region for condition in conditions for region in parse_conditions([condition])]
    alternatives = [[values] for values in ALL_CALLS]
    for condition in conditions:
        alternatives[condition.index] = _parse_comparison(condition)
    return list(product(*alternatives))


def list_constrained_indexes(region: Region) -> list[int]:
    """Return the indexes of the arguments that `region` depends on."""
    return [index for index, values in enumerate(region) if values != _ALL_VALUES]


def iterate_conditions(
    region: Region, *, use_ranges: bool
) -> Iterator[tuple[SeccompArgument, ...]]:
    """Yield the conditions of rules that match `region`, with inequalities only if `use_ranges`."""
    alternatives = [
        region[index].iterate_comparisons(index, use_ranges=use_ranges)
        for index in list_constrained_indexes(region)
    ]
    return product(*alternatives)


def intersect_regions(first: Region, second: Region) -> Region | None:
    """Return the calls that are in both `first` and `second`, or None if there are clearly none."""
    result = []
    for first_values, second_values in zip(first, second, strict=True):
        if (values := first_values.intersect(second_values)) is None:
            return None
        result.append(values)
    return tuple(result)


def subtract_region(region: Region, excluded: Region) -> Iterator[Region]:
    """Yield disjoint regions that together have the calls of `region` outside `excluded`."""
    if (overlap := intersect_regions(region, excluded)) is None:
        yield region
        return
    for index, excluded_values in enumerate(excluded):
        for other_values in excluded_values.iterate_complement():
            if values := region[index].intersect(other_values):
                yield (*overlap[:index], values, *region[index + 1 :])


def _parse_comparison(condition: SeccompArgument) -> list[ValueSet]:
    value = condition.value
    if condition.op == "SCMP_CMP_MASKED_EQ":
        return [ValueSet(mask=value, bits=(condition.value_two or 0) & value)]
    below = ValueSet(high=value - 1)
    above = ValueSet(low=value + 1)
    alternatives = {
        "SCMP_CMP_EQ": [ValueSet(value, value)],
        "SCMP_CMP_NE": [below, above],
        "SCMP_CMP_LT": [below],
        "SCMP_CMP_LE": [ValueSet(high=value)],
        "SCMP_CMP_GT": [above],
        "SCMP_CMP_GE": [ValueSet(low=value)],
    }[condition.op]
    return [values for values in alternatives if values.low <= values.high]
