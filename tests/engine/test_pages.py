from hypothesis import given, settings
from hypothesis import strategies as st

from infer.engine.pages import NO_PAGE, PageAllocator, most_pages
from infer.tensor import PAGE

WINDOWS = st.lists(st.none() | st.integers(1, 200), min_size=1, max_size=3, unique=True)


def held(table, kind):
    return {index: page for index, page in enumerate(table.pages[:, kind].tolist()) if page != NO_PAGE}


def seen_from(first, last, window):
    """The indices of the pages that the positions first to last attend to, with the cache up to `last`."""
    return {position // PAGE for position in range(max(first - window + 1, 0) if window else 0, last + 1)}


@settings(deadline=None)
@given(WINDOWS, st.lists(st.tuples(st.integers(0, 3), st.none() | st.integers(1, 150)), max_size=30))
def test_sequences_hold_the_pages_that_they_see_and_share_none(windows, events):
    allocator = PageAllocator(windows)
    tables = [allocator.new_table() for _ in range(4)]
    for index, tokens in events:
        table = tables[index]
        if tokens is None:
            allocator.release(table)
            allocator.shrink()
        else:
            allocator.reserve(table, tokens)
            for kind, window in enumerate(windows):
                assert held(table, kind).keys() == seen_from(table.length, table.length + tokens - 1, window)
            allocator.commit(table, tokens)
        total = 0
        for kind in range(len(windows)):
            pages = [page for table in tables for page in held(table, kind).values()]
            assert len(set(pages)) == len(pages)
            assert all(0 <= page < allocator.extent[kind] for page in pages)
            total += len(pages)
        assert allocator.in_use == total
    for table in tables:
        allocator.release(table)
    allocator.shrink()
    assert not any(allocator.extent.values())


@settings(deadline=None)
@given(WINDOWS, st.lists(st.integers(1, 150), min_size=1, max_size=30))
def test_one_sequence_stays_within_its_budget(windows, steps):
    allocator = PageAllocator(windows)
    table = allocator.new_table()
    for tokens in steps:
        allocator.reserve(table, tokens)
        allocator.commit(table, tokens)
    for window, extent in zip(windows, allocator.extent.values(), strict=True):
        assert extent <= most_pages(window, sum(steps), max(steps))


def test_a_window_reuses_its_pages():
    allocator = PageAllocator([None, 8])
    table = allocator.new_table()
    for _ in range(10 * PAGE):
        allocator.reserve(table, 1)
        allocator.commit(table, 1)
    assert allocator.extent == {0: 10, 1: 2}
