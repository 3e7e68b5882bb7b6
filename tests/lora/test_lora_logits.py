"""A model with an adapter gives PEFT's logits, whichever kind of file each of the two is."""

import itertools
import json
import logging
import shutil

import gguf
import numpy as np
import pytest

import infer
from adapters import ADAPTERS, assert_as_peft, case_of, edited_adapter, prompt_of, random_adapter, write_adapter
from backends import engine_of
from gguf_files import write_gguf
from infer.checkpoints import StoredTensor
from infer.graph.ir import Weight, inputs_of
from infer.plugins import Plugins
from oracle_cases import MODELS, assert_close, expected, sources
from stages import in_stages

FILES = [path.relative_to(ADAPTERS).as_posix() for path in sorted([*ADAPTERS.iterdir(), *ADAPTERS.glob("*/*.gguf")])]
LAYER_MATRICES = r"layers\.\d+\.(?!.*(experts|router|gate\.weight|kv_b_proj))"


def exact(source, backend="reference", **settings):
    return infer.load(source, backend, preset="exact", **{"speculate": "off", **settings})


def pairs():
    """Each adapter with each kind of base. Where the two are of one kind, there is less to go wrong."""
    for file, base in itertools.product(FILES, ["hf", "model.gguf"]):
        is_alike = file.endswith(".gguf") == base.endswith(".gguf")
        yield pytest.param(file, base, marks=[pytest.mark.thorough] * is_alike)


@pytest.mark.parametrize(("file", "base"), list(pairs()))
def test_the_logits_are_those_of_peft(file, base):
    adapter = file.partition("/")[0]
    with exact(MODELS / case_of(adapter) / base, lora=ADAPTERS / file) as model:
        assert_as_peft(model, adapter)


@pytest.mark.thorough
@pytest.mark.parametrize("preset", ["exact", "default"])
def test_the_cpu_runs_an_adapter(preset):
    with infer.load(MODELS / "llama/model.gguf", "cpu", preset=preset, lora=ADAPTERS / "llama") as model:
        assert_as_peft(model, "llama", preset)


@pytest.mark.thorough
@pytest.mark.parametrize("case", [case for case, file in sources() if file == "hf" and "logits" in expected(case)])
def test_in_every_family_an_adapter_does_what_merging_it_would(case, tmp_path):
    adapter, merged = random_adapter(case, tmp_path, rf"^(?!mtp|.*vision).*{LAYER_MATRICES}")
    ids = list(range(10, 30))
    with exact(merged) as model:
        wanted = model.logits(ids)
    for _, file in sources(case):
        with exact(MODELS / case / file, lora=adapter) as model:
            assert_close(model.logits(ids), wanted)


def test_an_update_of_a_rotated_matrix_works_in_the_models_own_basis(tmp_path):
    rotated = MODELS / "bonsai2-tied/model.gguf"
    with exact(rotated, fuse=False) as model:
        states = model.probe(list(range(10, 30)), ["layers.0.mlp_norm", "layers.0.up", "embedding"])
    rng = np.random.default_rng(0)
    width = states["embedding"].shape[1]
    first = rng.normal(0, 0.1, (2, width))
    second = rng.normal(0, 0.5, (states["layers.0.up"].shape[1], 2))
    adapter = write_adapter(tmp_path / "up", {"model.layers.0.mlp.up_proj": (first, second)})
    with exact(rotated, lora=adapter, fuse=False) as model:
        up = model.probe(list(range(10, 30)), "layers.0.up")["layers.0.up"]
        vocab = model.vocab_size
    assert_close(up, states["layers.0.up"] + states["layers.0.mlp_norm"] @ first.T @ second.T)

    table = rng.normal(0, 1, (vocab, 2))
    tensors = {"token_embd.weight.lora_a": table, "token_embd.weight.lora_b": first.T}
    with exact(rotated, lora=gguf_adapter(tmp_path / "table.gguf", "qwen35", tensors)) as model:
        embedding = model.probe(list(range(10, 30)), "embedding")["embedding"]
    assert_close(embedding, states["embedding"] + table[10:30] @ first)


def gguf_adapter(path, architecture, arrays):
    f32 = Plugins().formats["F32"]
    tensors = [StoredTensor(name, each.shape, f32, each.astype("<f4").tobytes()) for name, each in arrays.items()]
    write_gguf(path, {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"}, tensors)
    return path


def test_a_gguf_adapter_may_have_q_k_and_v_in_one_matrix(tmp_path):
    rng = np.random.default_rng(0)
    first = rng.normal(0, 0.1, (2, 64))
    second = rng.normal(0, 0.5, (128, 2))
    parts = {"q": second[:64], "k": second[64:96], "v": second[96:]}
    apart = {f"blk.1.attn_{name}.weight.lora_a": first for name in parts}
    apart |= {f"blk.1.attn_{name}.weight.lora_b": rows for name, rows in parts.items()}
    joined = {"blk.1.attn_qkv.weight.lora_a": first, "blk.1.attn_qkv.weight.lora_b": second}
    logits = []
    for number, tensors in enumerate((apart, joined)):
        with exact(MODELS / "llama/hf", lora=gguf_adapter(tmp_path / f"{number}.gguf", "llama", tensors)) as model:
            logits.append(model.logits(prompt_of("llama")))
    assert_close(*logits)
    assert np.abs(logits[0] - expected("llama")["logits"]).max() > 0.1


def test_a_quantised_base_keeps_its_bytes(tmp_path):
    file = MODELS / "llama-kquants/model.gguf"
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    rows, columns = stored["blk.0.ffn_up.weight"].shape[::-1]
    adapter = write_adapter(tmp_path, {"model.layers.0.mlp.up_proj": (np.ones((2, columns)), np.ones((rows, 2)))})
    with exact(file, lora=adapter) as model:
        weights = inputs_of(engine_of(model).program.graph.nodes, Weight)
        own = [weight.stored for weight in weights if weight.stored.name in stored]
        assert len(weights) == len(own) + 2
        assert all(tensor.data.tobytes() == stored[tensor.name].data.tobytes() for tensor in own)


@pytest.mark.parametrize("file", ["qwen35", "qwen35/adapter.gguf"])
@pytest.mark.thorough
def test_an_adapter_follows_the_order_that_quantising_at_load_gives_the_base(file):
    with exact(MODELS / "qwen35/hf", lora=ADAPTERS / file, quantize="F32") as model:
        assert_as_peft(model, "qwen35")


@pytest.mark.thorough
def test_a_multi_token_head_does_not_change_the_reply():
    replies = []
    for speculate in ("off", "mtp"):
        with exact(ADAPTERS / "qwen35", speculate=speculate) as model:
            replies.append(model.generate(prompt_of("qwen35")[:8], max_tokens=6, temperature=0).token_ids)
            assert (engine_of(model).program.graph.hidden is not None) == (speculate == "mtp")
    assert replies[0] == replies[1]


@pytest.mark.thorough
def test_as_in_peft_tensors_that_the_config_leaves_out_are_not_applied(tmp_path, caplog):
    def only_last_queries(tensors):
        return {name: each for name, each in tensors.items() if "layers.1.self_attn.q_proj" in name}

    narrowed = edited_adapter("llama", tmp_path / "a", target_modules=["q_proj"], layers_to_transform=1)
    stripped = edited_adapter("llama", tmp_path / "b", only_last_queries, target_modules=".*")
    with caplog.at_level(logging.WARNING), exact(narrowed) as first, exact(stripped) as second:
        assert np.array_equal(first.logits([5, 6, 7]), second.logits([5, 6, 7]))
    assert "15 updates" in caplog.text


def test_an_adapter_for_fewer_layers_is_warned_of(tmp_path, caplog):
    def first_layer(tensors):
        return {name: each for name, each in tensors.items() if "layers.0" in name}

    exact(edited_adapter("llama", tmp_path, first_layer)).close()
    assert "nothing for layer 1" in caplog.text


def test_the_adapters_own_name_may_be_left_in_its_tensors(tmp_path):
    def named(tensors):
        return {name.replace("_A", "_A.default").replace("_B", "_B.default"): each for name, each in tensors.items()}

    with exact(edited_adapter("llama", tmp_path, named)) as model:
        assert_as_peft(model, "llama")


@pytest.mark.parametrize("base", ["hf", "model.gguf"])
def test_a_chat_template_that_was_saved_with_the_adapter_is_used(tmp_path, base):
    adapter = edited_adapter("llama", tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(MODELS / "llama/hf" / name, adapter / name)
    (adapter / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}!{% endfor %}")
    with exact(MODELS / "llama" / base, lora=adapter) as model:
        assert model.tokenizer.render_chat([{"role": "user", "content": "Hi"}]) == "Hi!"


def test_a_chat_template_without_its_tokenizer_is_warned_of(tmp_path, caplog):
    (edited_adapter("llama", tmp_path) / "chat_template.jinja").write_text("Hi!")
    infer.load_tokenizer(tmp_path)
    assert "is not used, since no tokenizer.json" in caplog.text


def test_a_token_that_took_an_unused_row_of_a_trained_table_is_read(tmp_path):
    adapter = edited_adapter("llama", tmp_path)
    definition = json.loads((MODELS / "llama/hf/tokenizer.json").read_bytes())
    unused = definition["added_tokens"][-1]
    unused["content"] = "<new>"
    (adapter / "tokenizer.json").write_text(json.dumps(definition))
    assert infer.load_tokenizer(adapter).encode("<new>") == [unused["id"]]


def test_pipeline_stages_each_apply_their_part_of_an_adapter():
    with in_stages(2, ADAPTERS / "llama", "reference", "exact") as model:
        assert_as_peft(model, "llama")
