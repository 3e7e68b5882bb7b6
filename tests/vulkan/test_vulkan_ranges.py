from hypothesis import given
from hypothesis import strategies as st

from infer_vulkan.ranges import FreeRanges

SIZE = 256


@given(st.lists(st.tuples(st.integers(1, 100), st.sampled_from([1, 4, 16, 64]), st.booleans())), st.randoms())
def test_ranges_are_aligned_never_overlap_and_join_up_again(requests, random):
    ranges, taken = FreeRanges(SIZE), []
    for nbytes, alignment, give_one_back in requests:
        used = {byte for offset, length in taken for byte in range(offset, offset + length)}
        fits = (at for at in range(0, SIZE - nbytes + 1, alignment) if used.isdisjoint(range(at, at + nbytes)))
        offset = ranges.take(nbytes, alignment)
        assert offset == next(fits, None)
        if offset is not None:
            taken.append((offset, nbytes))
        random.shuffle(taken)
        if give_one_back and taken:
            ranges.give_back(*taken.pop())
        assert ranges.unused == (not taken)
    for each in taken:
        ranges.give_back(*each)
    assert ranges.take(SIZE, 1) == 0
