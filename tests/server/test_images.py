import base64
import io
import socket
from urllib.parse import quote

import pytest
from PIL import Image

from oracle_cases import description, expected, images_of

(FILE,) = images_of("qwen3vl")
DATA = base64.b64encode(FILE.read_bytes()).decode()


def url_of(image, format="PNG"):
    image.save(file := io.BytesIO(), format)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def ask(server, *parts):
    parts = [{"type": "image_url", "image_url": {"url": part}} if isinstance(part, str) else part for part in parts]
    return server.call("/v1/chat/completions", {"messages": [{"role": "user", "content": parts}], "max_tokens": 6})


def test_every_api_takes_an_image_as_data_and_in_no_other_way(serve):
    server, url = serve("qwen3vl"), f"data:image/png;base64,{DATA}"

    def chat(part):
        return [{"role": "user", "content": [part]}]

    wanted = server.model.chat(chat({"type": "image", "image": FILE}), max_tokens=6).text
    assert ask(server, url).json["choices"][0]["message"]["content"] == wanted
    part = {"type": "input_image", "image_url": url}
    assert server.openai.responses.create(model="", input=chat(part), max_output_tokens=6).output_text == wanted
    part = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
    assert server.anthropic.messages.create(model="", messages=chat(part), max_tokens=6).content[0].text == wanted

    with socket.create_server(("127.0.0.1", 0)) as ours:
        for place in (str(FILE), FILE.as_uri(), f"http://127.0.0.1:{ours.getsockname()[1]}/image.png"):
            parts = [
                {"type": kind, key: place}
                for kind in ("image", "image_url")
                for key in ("image", "image_url", "url", "path")
            ]
            for part in (place, *parts):
                assert ask(server, part).status == 400
            reply = ask(server, {"type": "image_url", "image_url": url, "image": place + ".absent"})
            assert reply.json["choices"][0]["message"]["content"] == wanted
            assert (
                server.call("/v1/responses", {"input": chat({"type": "input_image", "image_url": place})}).status == 400
            )
            part = {"type": "image", "source": {"type": "url", "url": place}}
            assert server.call("/v1/messages", {"messages": chat(part), "max_tokens": 1}).status == 400
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()


def test_images_are_limited_before_they_are_decoded(serve):
    server = serve("qwen3", max_images=2, max_image_bytes=2000, max_pixels=100_000)
    small, large = (url_of(Image.new("1", (side, side))) for side in (8, 250))
    cases = [
        ([small] * 3, 413, "3 images"),
        ([large] * 2, 413, "125000 pixels"),
        ([url_of(Image.effect_noise((64, 64), 99))], 413, "2.0 KiB"),
        ([url_of(Image.new("1", (8, 8)), "TIFF")], 400, "PNG"),
        (["data:image/png;base64,é"], 400, "base64"),
        ([small], 400, "takes no images"),
    ]
    for urls, status, words in cases:
        reply = ask(server, *urls)
        assert reply.status == status and words in reply.json["error"]["message"]


def test_an_image_is_taken_in_any_form_of_data_url_and_as_bare_base64(serve):
    server = serve("qwen3vl")
    urls = [f"data:image/png;base64,{DATA}", f"DATA:;a=b;Base64,{DATA}\n", f"data:,{quote(FILE.read_bytes())}", DATA]
    first, *others = (ask(server, url).json["choices"][0]["message"]["content"] for url in urls)
    assert others == [first] * 3


@pytest.mark.parametrize("bad", [DATA[:400], "data:,text", "data:,<html>", "data:;base64,*", "cat.png"], ids=range(5))
def test_the_image_at_fault_is_named_in_the_words_that_agents_look_for(serve, bad):
    reply = ask(serve("qwen3vl"), DATA, bad, DATA)
    message = reply.json["error"]["message"]
    assert reply.status == 400 and "Could not process image" in message and "image 2 of 3" in message


@pytest.mark.parametrize("case", ["gemma3-vision", pytest.param("lfm2-vl", marks=pytest.mark.thorough)])
def test_images_with_markup_of_their_own_are_served_and_counted(serve, case):
    server = serve(case)
    image = Image.open(*images_of(case))
    messages = description(case)["image_chat"]["messages"]
    for turn, each in ((0, image), (2, image.crop(description(case)["image_chat"]["strip"]))):
        part = {"type": "image_url", "image_url": {"url": url_of(each)}}
        messages[turn]["content"] = [part if old["type"] == "image" else old for old in messages[turn]["content"]]
    reply = server.call("/v1/chat/completions", {"messages": messages, "max_tokens": 1, "temperature": 0}).json
    want = expected(case)
    assert reply["usage"]["prompt_tokens"] == len(want["chat_ids"])
    assert reply["choices"][0]["message"]["content"] == server.model.tokenizer.decode(
        [want["chat_logits"][-1].argmax()]
    )
