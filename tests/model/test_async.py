"""The calls for asyncio give what the plain ones do, and stop when nobody wants their replies."""

import asyncio
import threading

import pytest

import infer
from oracle_cases import MODELS

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"logit_bias": {87: 1000}}


@pytest.fixture(scope="module")
def model():
    with infer.load(MODELS / "llama" / "model.gguf", "reference", context=100_000, sequences=4) as model:
        yield model


async def until_idle(model):
    async with asyncio.timeout(60):
        while model.load.running or model.load.waiting:
            await asyncio.sleep(0.001)


def test_replies_are_those_of_the_plain_calls(model):
    async def replies():
        stream = model.astream(HI, max_tokens=5)
        text = "".join([piece async for piece in stream])
        return await model.agenerate("Hi", max_tokens=5), await model.achat(HI, max_tokens=5), text, stream.completion

    chat = model.chat(HI, max_tokens=5)
    assert asyncio.run(replies()) == (model.generate("Hi", max_tokens=5), chat, chat.text, chat)


def test_more_calls_than_can_run_at_once_are_all_answered_by_a_few_threads(model):
    async def token_ids():
        replies = await asyncio.gather(
            *(model.agenerate([1], max_tokens=2, logit_bias={n: 1000}) for n in range(60, 80))
        )
        return [reply.token_ids for reply in replies]

    assert asyncio.run(token_ids()) == [[n, n] for n in range(60, 80)]
    assert sum(thread.name.startswith("infer-async") for thread in threading.enumerate()) <= 4


def test_cancelling_stops_replies_that_run_and_those_that_wait(model):
    async def cancel():
        tasks = [asyncio.create_task(model.agenerate("Hi", **ENDLESS)) for _ in range(6)]
        while model.load.running < 4:
            await asyncio.sleep(0.001)
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert all(isinstance(each, asyncio.CancelledError) for each in outcomes)
        await until_idle(model)
        return await model.agenerate("Hi", max_tokens=2, **ENDLESS)

    assert asyncio.run(cancel()).text == "xx"


@pytest.mark.parametrize("way", ["closed", "dropped"])
def test_a_stream_that_is_left_stops(model, way):
    async def leave():
        stream = model.astream("Hi", **ENDLESS)
        assert await anext(stream) == "x"
        if way == "closed":
            stream.close()
            with pytest.raises(infer.InferError, match="ended early"):
                await stream.finish()
        del stream
        await until_idle(model)

    asyncio.run(leave())


def test_closing_a_stream_that_waits_behind_others_ends_it_at_once(model):
    async def close():
        others = [asyncio.create_task(model.agenerate("Hi", **ENDLESS)) for _ in range(4)]
        stream = model.astream("Hi")
        reading = asyncio.create_task(stream.finish())
        await asyncio.sleep(0)
        stream.close()
        with pytest.raises(infer.InferError, match="ended early"):
            await asyncio.wait_for(reading, 10)
        for task in others:
            task.cancel()
        await asyncio.wait(others)
        await until_idle(model)

    asyncio.run(close())


def test_what_is_wrong_with_a_request_is_raised_to_its_task(model):
    with pytest.raises(infer.InferError, match="temperature"):
        asyncio.run(model.achat(HI, temperature=-1))


def test_each_prompt_of_a_batch_may_have_options_of_its_own(model):
    replies = model.generate_batch(["a", HI], [{"max_tokens": 1}, {"logit_bias": {88: 1000}}], max_tokens=3, **ENDLESS)
    assert [reply.token_ids for reply in replies] == [[87], [88, 88, 88]]


@pytest.mark.parametrize("options", [[{}], {"max_tokens": 1}, [{}, 3]])
def test_options_that_are_not_one_for_each_prompt_are_refused(model, options):
    with pytest.raises(infer.InferError, match="options"):
        model.generate_batch(["a", "b"], options)
