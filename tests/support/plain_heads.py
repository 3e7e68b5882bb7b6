"""The forwards of the multi-token heads in float64, from Hugging Face's tensors: no graph, no cache and no pages."""

import json

import numpy as np
from safetensors.numpy import load_file

from oracle_cases import MODELS, edited_folder, expected

HEADS = MODELS.parent / "heads"


def weights_in(folder):
    return {
        name.removesuffix(".weight"): x.astype(float) for name, x in load_file(folder / "model.safetensors").items()
    }


def qwen35moe_with_head(folder):
    """The oracle's mixture, with a head whose layer is the last one with its rows shuffled."""
    rng = np.random.default_rng(0)

    def with_head(tensors):
        last = {name.partition(".layers.3.")[2]: x for name, x in tensors.items() if ".layers.3." in name}
        head = {f"mtp.layers.0.{name}": rng.permutation(x) for name, x in last.items()}
        sizes = {"fc": (64, 128), "norm": 64, "pre_fc_norm_hidden": 64, "pre_fc_norm_embedding": 64}
        dtype = last["input_layernorm.weight"].dtype
        return tensors | head | {f"mtp.{name}.weight": rng.normal(0, 0.1, n).astype(dtype) for name, n in sizes.items()}

    return edited_folder("qwen35moe", folder, tensors=with_head)


def normed(x, weight):
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6) * weight


def rotated(x, positions, frequencies):
    """x is [token, head, dimension]. Each pair has one half in each half of the rotated dimensions."""
    pairs = len(frequencies)
    z = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * np.exp(1j * np.outer(positions, frequencies))[:, None]
    return np.concatenate([z.real, z.imag, x[..., 2 * pairs :]], axis=-1)


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def attention(q, k, v):
    """One token's queries over [token, KV head, dimension]."""
    k, v = (np.repeat(each, len(q) // each.shape[1], axis=1) for each in (k, v))
    return np.einsum("hk,khd->hd", softmax(np.einsum("hd,khd->hk", q, k)), v).ravel()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class QwenHead:
    """Qwen3.5's head, along an oracle case's prompt and greedy reply."""

    def __init__(self, case, folder):
        self.w = w = weights_in(folder)
        self.config = json.loads((folder / "config.json").read_bytes())["text_config"]
        self.table = w["model.language_model.embed_tokens"]
        self.output = w.get("lm_head", self.table)
        arrays = expected(case)
        self.tokens = [*arrays["input_ids"].tolist(), *arrays["greedy_ids"].tolist()]
        # The output matrix has full rank, so transformers' logits give away its hidden states.
        logits = np.concatenate([arrays["logits"], arrays["greedy_logits"][1:]])
        self.hidden = np.linalg.lstsq(self.output, logits.T.astype(float))[0].T

    def logits(self, length, tokens):
        """The logits after each of the tokens, which follow the first `length` of the case's."""
        hidden = [np.zeros(self.hidden.shape[1]), *self.hidden[:length]]
        for count in range(1, len(tokens) + 1):
            hidden.append(self._last_state([*self.tokens[:length], *tokens[:count]], np.array(hidden)))
        return np.array(hidden[length + 1 :]) @ self.output.T

    def _last_state(self, tokens, hidden):
        w = {name.removeprefix("mtp.").removeprefix("layers.0."): x for name, x in self.w.items() if name[:4] == "mtp."}
        embedded = normed(self.table[tokens], 1 + w["pre_fc_norm_embedding"])
        x = np.hstack([embedded, normed(hidden, 1 + w["pre_fc_norm_hidden"])]) @ w["fc"].T
        h = normed(x, 1 + w["input_layernorm"])
        dim = self.config["head_dim"]
        q, gate = np.split((h @ w["self_attn.q_proj"].T).reshape(len(x), -1, 2 * dim), 2, axis=-1)
        k, v = ((h @ w[f"self_attn.{name}_proj"].T).reshape(len(x), -1, dim) for name in "kv")
        frequencies = self.config["rope_parameters"]["rope_theta"] ** -(np.arange(dim // 8) / (dim // 8))
        q = rotated(normed(q, 1 + w["self_attn.q_norm"]), range(len(x)), frequencies)
        k = rotated(normed(k, 1 + w["self_attn.k_norm"]), range(len(x)), frequencies)
        x = x[-1] + w["self_attn.o_proj"] @ (attention(q[-1] / dim**0.5, k, v) * sigmoid(gate[-1].ravel()))
        return normed(x + self._feed_forward(w, normed(x, 1 + w["post_attention_layernorm"])), 1 + w["norm"])

    def _feed_forward(self, w, x):
        def mlp(gate, up, down):
            return down @ ((gate @ x) * sigmoid(gate @ x) * (up @ x))

        def named(stem):
            return mlp(*(w[f"{stem}.{kind}_proj"] for kind in ("gate", "up", "down")))

        def expert(n):
            if "mlp.experts.gate_up_proj" not in w:
                return named(f"mlp.experts.{n}")
            return mlp(*np.split(w["mlp.experts.gate_up_proj"][n], 2), w["mlp.experts.down_proj"][n])

        if "mlp.gate" not in w:
            return named("mlp")
        scores = w["mlp.gate"] @ x
        chosen = np.argsort(-scores)[: self.config["num_experts_per_tok"]]
        shared = named("mlp.shared_expert") * sigmoid(w["mlp.shared_expert_gate"] @ x)
        return shared + softmax(scores[chosen]) @ np.array([expert(n) for n in chosen])


def gemma_head_logits(tokens):
    """The assistant's logits after each of the tokens, from the hidden state and the keys that transformers has."""
    w = weights_in(HEADS / "gemma4/hf")
    table = weights_in(MODELS / "gemma4/hf")["model.language_model.embed_tokens"]
    arrays = np.load(HEADS / "gemma4/expected.npz")
    position = arrays["full_attention"].shape[2]
    frequencies = {
        "sliding_attention": 100.0 ** -(np.arange(8) / 8),
        "full_attention": 1000.0 ** -(np.arange(16) / 16) * (np.arange(16) < 4),
    }
    hidden = arrays["hidden"]
    rows = []
    for token in tokens:
        x = w["pre_projection"] @ np.concatenate([table[token] * table.shape[1] ** 0.5, hidden])
        for index, kind in enumerate(frequencies):
            layer = {name.removeprefix(f"model.layers.{index}."): tensor for name, tensor in w.items()}
            k, v = arrays[kind].swapaxes(1, 2)
            q = (layer["self_attn.q_proj"] @ normed(x, layer["input_layernorm"])).reshape(1, -1, k.shape[-1])
            (q,) = rotated(normed(q, layer["self_attn.q_norm"]), [position], frequencies[kind])
            x = x + normed(layer["self_attn.o_proj"] @ attention(q, k, v), layer["post_attention_layernorm"])
            h = normed(x, layer["pre_feedforward_layernorm"])
            gate = layer["mlp.gate_proj"] @ h
            opened = gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2
            mixed = layer["mlp.down_proj"] @ (opened * (layer["mlp.up_proj"] @ h))
            x = (x + normed(mixed, layer["post_feedforward_layernorm"])) * layer["layer_scalar"]
        x = normed(x, w["model.norm"])
        hidden = w["post_projection"] @ x
        rows.append(w["model.embed_tokens"] @ x)
    return np.array(rows)
