import pytest

from infer.buffers import BufferPool, OutOfMemory, PoolError
from infer.host import HostMemory


@pytest.fixture
def pool():
    return BufferPool(HostMemory.allocate, limit=100)


def test_released_memory_is_reused_and_counted(pool):
    first, _ = pool.acquire(40, "a"), pool.acquire(10, "b")
    memory = first.memory
    pool.release(first)
    assert (pool.in_use, pool.held) == (10, 50)
    again = pool.acquire(40, "c")
    assert again.memory is memory
    pool.release(again)
    pool.trim()
    assert (pool.in_use, pool.held, pool.peak) == (10, 10, 50)


def test_a_released_buffer_is_dead_even_when_its_memory_is_leased_again(pool):
    buffer = pool.acquire(8, "scores")
    pool.release(buffer)
    pool.acquire(8, "other")
    with pytest.raises(PoolError, match=r"scores.*after its release"):
        buffer.memory.read(1)
    with pytest.raises(PoolError, match=r"scores.*twice"):
        pool.release(buffer)
    assert pool.in_use == 8


def test_a_full_device_is_given_back_what_is_idle_before_it_is_called_full():
    def allocate(nbytes):
        if pool.held + nbytes > 100:
            raise MemoryError
        return HostMemory.allocate(nbytes)

    pool = BufferPool(allocate)
    pool.release(pool.acquire(60, "old cache"))
    pool.acquire(70, "new cache")
    assert (pool.in_use, pool.held) == (70, 70)
    with pytest.raises(OutOfMemory, match="the device has no more"):
        pool.acquire(40, "more")


def test_another_pools_buffer_is_refused(pool):
    with pytest.raises(PoolError, match="not of this pool"):
        pool.release(BufferPool(HostMemory.allocate).acquire(8, "a"))


def test_a_leak_is_named_and_freed(pool):
    pool.acquire(8, "forgotten")
    with pytest.raises(PoolError, match=r"leaked.*forgotten"):
        pool.close()
    assert pool.held == 0


def test_idle_memory_gives_way_before_the_limit_is_an_error(pool):
    pool.release(pool.acquire(60, "a"))
    pool.acquire(100, "b")
    with pytest.raises(OutOfMemory, match="memory_limit is 100 bytes"):
        pool.acquire(1, "c")
    assert pool.peak == 100


def test_adopted_memory_is_never_handed_out_again(pool):
    memory = HostMemory.allocate(8)
    pool.release(pool.adopt(memory, 8, "a"))
    assert pool.held == 0
    assert pool.acquire(8, "b").memory is not memory


def test_a_device_that_has_no_more_is_an_error_for_the_user():
    with pytest.raises(OutOfMemory, match="the device has no more"):
        BufferPool(HostMemory.allocate).acquire(2**70, "a")
