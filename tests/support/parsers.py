"""Our parsers, each as a function of bytes that raises only if it finds a fault. Hypothesis and atheris drive them."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors import SafetensorError, deserialize
from safetensors.numpy import save

from gguf_files import write_gguf
from infer.checkpoints.gguf import GGUFReader, Strings
from infer.checkpoints.gguf_header import read_header
from infer.checkpoints.huggingface import read_index
from infer.checkpoints.manifest import manifest_text, read_manifest
from infer.checkpoints.safetensors import read_safetensors
from infer.errors import InferError
from infer.plugins import Plugins
from infer.text import read_tokenizer
from infer.text.dialects import Call, CallDialect, ChannelDialect
from infer.text.reply_channels import parser_for
from infer.text.reply_parser import ReplyFormat
from infer.text.reply_parts import Kind, Part
from infer.text.sandbox import Template
from infer.text.tools import Tools
from infer.tracing import trace

MODELS = Path(__file__).parents[1] / "oracle" / "models"
PLUGINS = Plugins()
DIALECTS = PLUGINS.dialects
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = Tools(schemas={"f": {"properties": {"x": {"type": ["integer", "array"]}, "y": {"type": "string"}}}})
CALLS = [
    (DIALECTS["hermes"], '<tool_call>\n{"name": "f", "arguments": {"x": [1, 2.5e3], "y": "\\u00e9"}}\n</tool_call>'),
    (DIALECTS["qwen-tags"], "<tool_call><function=f><parameter=x>\n[1, None]\n</parameter></function></tool_call>"),
    (DIALECTS["lfm2"], "<|tool_call_start|>[f(x=(1, {'a': True}), y='it's\\n')]<|tool_call_end|>"),
    (DIALECTS["gemma4"], '<|tool_call>call:f{x:[1,{a:null}],y:<|"|>a<|"|>}<tool_call|>'),
    (DIALECTS["llama3"], '<|python_tag|>{"name": "f", "parameters": {"x": 1}}; {"name": "f"}'),
    (DIALECTS["mistral"], '[TOOL_CALLS]f[CALL_ID]a1[ARGS]{"x": 1}[TOOL_CALLS][{"name": "f", "arguments": {}}]'),
    (DIALECTS["deepseek-r1"], DIALECTS["deepseek-r1"].text_of(Call("f", {"x": [1]}))),
    (DIALECTS["minicpm5"], '<function name="f"><param name="x">1</param><param name="y"><![CDATA[<]]></param>'),
    (DIALECTS["functionary-3.2"], '>>>all\n>>>f\n{"x": 1}>>>f\n{}'),
    (DIALECTS["harmony"], '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": [1]}<|end|>'),
    (DIALECTS["llm-jp"], '<|start|> assistant to=functions.f<|channel|> commentary json<|message|> {"x": 1}<|end|>'),
]


@dataclass(frozen=True)
class Parser:
    check: Callable[[Path], None]
    """Of a file. An `InferError` is a sound answer."""
    samples: Callable[[], Sequence[bytes]]
    """Valid inputs to start from."""

    def run(self, data: bytes, folder: Path) -> None:
        (file := folder / "input").unlink(missing_ok=True)  # An earlier one may still be mapped.
        file.write_bytes(data)
        try:
            self.check(file)
        except InferError as error:
            assert "\n" not in str(error) and len(str(error)) < 2000


def _gguf(file: Path) -> None:
    """What opens can be read to its end."""
    checkpoint = GGUFReader().read(file, PLUGINS.formats.all)
    assert all(tensor.decode().shape == tensor.shape for tensor in checkpoint.tensors.values())
    assert all(len(list(value)) == len(value) for value in checkpoint.metadata.values() if isinstance(value, Strings))


def _small_gguf() -> list[bytes]:
    tensors = GGUFReader().read(MODELS / "llama-kquants/model.gguf", PLUGINS.formats.all).tensors
    keys = {"general.architecture": "llama", "a": ["x", "é"], "b": (np.ones(2), Strings.of("xy")), "c": True, "d": -1}
    with TemporaryDirectory() as folder:
        write_gguf(file := Path(folder, "small.gguf"), keys, [tensors["token_embd.weight"].rows(0, 1)])
        return [file.read_bytes()]


def _model(file: Path) -> None:
    """The input is a header. Small positive numbers follow it, for its weights."""
    with file.open("ab") as end:
        end.write(b"\x3c" * (1 << 20))
    read_tokenizer(trace(PLUGINS, file, None).checkpoint, DIALECTS.all).encode_chat(HELLO)


def _headers() -> list[bytes]:
    cases = ("llama", "gemma3", "gemma4-moe", "qwen35moe", "lfm2moe", "bonsai2-tied")
    headers = (read_header(MODELS / case / "model.gguf") for case in cases)
    return [header.data[: header.data_start] for header in headers]


def _safetensors(file: Path) -> None:
    """What we open, the format's own library reads as the same."""
    ours = read_safetensors(file, PLUGINS.formats.all)
    with suppress(SafetensorError):  # Its JSON parser is the stricter one.
        theirs = {name: (tuple(each["shape"]), bytes(each["data"])) for name, each in deserialize(file.read_bytes())}
        assert {name: (tensor.shape, tensor.data.tobytes()) for name, tensor in ours.items()} == theirs


def _index(file: Path) -> None:
    for shard in read_index(file).values():
        assert (file.parent / shard).resolve().parent == file.parent.resolve()


def _manifest(file: Path) -> None:
    assert all(len(bytes.fromhex(digest)) == 32 for digest in read_manifest(file).values())


def _template(file: Path) -> None:
    Template(file.read_bytes().decode(errors="replace"), file).render({"messages": HELLO})


def split(calling: CallDialect | ChannelDialect, pieces: Sequence[str]) -> list[Part]:
    """With neighbouring texts joined."""
    if isinstance(calling, ChannelDialect):
        parser = parser_for(ReplyFormat(channels=calling, tools=TOOLS))
    else:
        parser = parser_for(ReplyFormat(DIALECTS["think"], calling=calling, tools=TOOLS))
    parts: list[Part] = []
    for part in [part for piece in pieces for part in parser.push(piece)] + parser.push("", is_last=True):
        if part.kind is Kind.ARGUMENTS:  # How much of a call that breaks off is given out depends on the cuts.
            continue
        joins = parts and part.kind is parts[-1].kind is not Kind.CALL
        parts.append(part._replace(text=parts.pop().text + part.text) if joins else part)
    return parts


def _reply(file: Path) -> None:
    """In each dialect, a reply splits the same however it arrives, and its calls are JSON objects for known tools."""
    text = file.read_bytes().decode(errors="replace")
    for calling, _ in CALLS:
        parts = split(calling, [text])
        assert parts == split(calling, text)
        for call in (part for part in parts if part.kind is Kind.CALL):
            assert call.name == "f" and isinstance(json.loads(call.text.encode()), dict)


PARSERS = {
    "gguf": Parser(_gguf, _small_gguf),
    "model": Parser(_model, _headers),
    "safetensors": Parser(
        _safetensors, lambda: [save({"a": np.ones((2, 3), "f2"), "b": np.ones(0, "f4")}, {"k": "v"})]
    ),
    "index": Parser(_index, lambda: [json.dumps({"weight_map": {"a": "a.safetensors"}}).encode()]),
    "manifest": Parser(_manifest, lambda: [manifest_text({"a.gguf": "0a" * 32, "b\nc": "f" * 64})]),
    "template": Parser(
        _template,
        lambda: [
            b"{% for m in messages[:9] %}{{ '%5s' % m.role ~ 'ab' * 2**3 }}{{ m | tojson(indent=2) }}{% endfor %}"
        ],
    ),
    "reply": Parser(_reply, lambda: [f"<think>\nSo.\n</think>\n\nYes {call} No".encode() for _, call in CALLS]),
}
