import json
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from infer_ray.prefix_hashes import prefix_hashes
from infer_ray.routing import SLACK, Candidate, Router
from infer_ray.sizing import even_share

quick = settings(max_examples=40, deadline=None)
SYSTEM = {"role": "system", "content": "Answer as a lighthouse keeper would. " * 100}
queues = st.lists(st.integers(0, 40), min_size=1, max_size=5)


def among(lengths, sequences=64):
    return [Candidate(id, queue, sequences) for id, queue in enumerate(lengths)]


def chat(number, turns):
    said = [{"role": ("user", "assistant")[i % 2], "content": f"{number} {i}"} for i in range(2 * turns - 1)]
    return prefix_hashes([SYSTEM, *said])


@quick
@given(st.lists(st.tuples(st.lists(st.integers(0, 9), max_size=6), queues), max_size=40), st.integers(1, 30))
def test_no_prefix_sends_a_request_to_a_swamped_replica_and_memory_is_bounded(requests, sequences):
    router = Router(capacity=5)
    for hashes, lengths in requests:
        chosen = router.choose(hashes, candidates := among(lengths, sequences))
        assert chosen in candidates and chosen.queue <= 2 * min(lengths) + SLACK and len(router) <= 5
        assert chosen.queue < sequences or min(lengths) >= sequences


@given(queues)
@quick
def test_a_new_prompt_takes_the_shortest_queue(lengths):
    assert Router().choose(chat(0, 1), among(lengths)).queue == min(lengths)


@quick
@given(st.lists(st.tuples(st.integers(0, 7), st.lists(st.integers(0, SLACK), min_size=3, max_size=3)), max_size=60))
def test_later_turns_reach_the_replica_of_the_first_however_chats_interleave(requests):
    router, turns, homes = Router(), Counter(), {}
    for number, lengths in requests:
        turns[number] += 1
        chosen = router.choose(chat(number, turns[number]), among(lengths)).id
        assert homes.setdefault(number, chosen) == chosen


@quick
@given(st.integers(2, 5), st.integers(1, 3), st.booleans())
def test_a_shared_prefix_spreads_evenly_even_with_no_queue(replicas, turns, is_raw):
    router, served = Router(), Counter()
    for number in range(10 * replicas):
        for turn in range(1, turns + 1):
            hashes = prefix_hashes(f"{SYSTEM['content']}{number}") if is_raw else chat(number, turn)
            served[router.choose(hashes, among([0] * replicas)).id] += 1
    assert len(served) == replicas and min(served.values()) >= 0.8 * 10 * turns


def test_a_chat_whose_replica_has_gone_settles_on_another():
    router = Router()
    assert router.choose(chat(0, 1), among([0, 1, 2])).id == 0
    assert router.choose(chat(0, 2), among([0, 2, 1])[1:]).id == 2
    assert router.choose(chat(0, 3), among([0, 0, 3])[1:]).id == 2


@quick
@given(st.one_of(st.tuples(st.text(max_size=300), st.text()), st.tuples(*[st.lists(st.integers(0, 2**17))] * 2)))
def test_a_longer_prompt_keeps_the_hashes_of_its_start(parts):
    start, whole = prefix_hashes(parts[0] * 9), prefix_hashes(parts[0] * 9 + parts[1])
    assert whole[: len(start)] == start


def test_hashes_differ_from_where_prompts_do_and_an_image_makes_few():
    first, second = prefix_hashes("a" * 200 + "b" + "a" * 200), prefix_hashes("a" * 401)
    assert first[:3] == second[:3] and not set(first[3:]) & set(second[3:]) and len(first) == 6
    assert not set(prefix_hashes([SYSTEM], tools=[{"name": "a"}])) & set(prefix_hashes([SYSTEM]))
    assert len(prefix_hashes([{"role": "user", "content": "A" * 2**24}])) < 400


def test_whatever_a_user_gives_has_hashes_so_that_the_model_can_refuse_it():
    for text in ('"\\ud800"', "5", "{}", "[]", '[{"role": 1}, 2]', "null"):
        assert prefix_hashes(json.loads(text)) == prefix_hashes(json.loads(text))


@quick
@given(st.lists(st.integers(0, 64), max_size=6), st.integers(1, 12))
def test_a_share_of_cpus_is_the_largest_that_fits(free, processes):
    def fits(share):
        left = list(free)
        for _ in range(processes):
            if max(left, default=0) < share:
                return False
            left[left.index(max(left))] -= share
        return True

    share = even_share(free, processes)
    assert (share == 1 or fits(share)) and not fits(share + 1)
