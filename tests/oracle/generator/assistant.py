"""Makes a tiny Gemma 4 assistant for the case gemma4, with its logits from transformers and its GGUF from llama.cpp.

Run it with a Python that has torch and transformers: `python assistant.py LLAMA_CPP_SOURCE`.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Gemma4AssistantConfig, Gemma4AssistantForCausalLM

TARGET = Path(__file__).parents[1] / "models" / "gemma4"
OUT = Path(__file__).parents[1] / "heads" / "gemma4"
DRAFT = 3


def random_assistant(target):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_kv_shared_layers": 2, "final_logit_softcapping": None}
    sizes |= {"layer_types": ["sliding_attention", "full_attention"], "use_double_wide_mlp": False}
    sizes |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = Gemma4AssistantConfig(text_config=target | sizes, backbone_hidden_size=target["hidden_size"])
    assistant = Gemma4AssistantForCausalLM(config).float()
    torch.manual_seed(0)
    for name, tensor in assistant.state_dict().items():
        values = torch.randn(tensor.shape) * tensor.shape[-1] ** -0.5 if tensor.ndim == 2 else torch.rand(tensor.shape)
        tensor.copy_((values if tensor.ndim == 2 or "q_norm" in name else values + 0.5).bfloat16())
    return assistant.eval()


@torch.no_grad()
def main(llama_cpp):
    text_config = json.loads((TARGET / "hf/config.json").read_text())["text_config"]
    assistant = random_assistant(text_config)
    target = AutoModelForCausalLM.from_pretrained(TARGET / "hf", dtype=torch.float32)
    case = np.load(TARGET / "expected.npz")
    prompt = torch.tensor(case["input_ids"])[None]
    outputs = target(prompt, output_hidden_states=True, return_shared_kv_states=True)
    # As in llama.cpp, the window counts from the token that is being drafted from, whose keys do not exist yet.
    shared = dict(outputs.shared_kv_states)
    shared["sliding_attention"] = [x[:, :, 1 - text_config["sliding_window"] :] for x in shared["sliding_attention"]]
    hidden = outputs.hidden_states[-1][:, -1:]
    arrays = {"hidden": hidden[0, 0], **{name: torch.cat(list(pair)) for name, pair in shared.items()}}
    logits = []
    for token in case["greedy_ids"][:DRAFT]:
        joined = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), hidden], dim=-1)
        drafted = assistant(
            inputs_embeds=joined, position_ids=torch.tensor([[prompt.shape[1]]]), shared_kv_states=shared
        )
        hidden = drafted.last_hidden_state
        logits.append(drafted.logits[0, 0])

    assistant.bfloat16().save_pretrained(OUT / "hf")
    (OUT / "hf/generation_config.json").unlink(missing_ok=True)
    np.savez(OUT / "expected.npz", logits=torch.stack(logits).numpy(), **{k: x.numpy() for k, x in arrays.items()})
    with tempfile.TemporaryDirectory() as folder:
        for file in (*(OUT / "hf").iterdir(), *(TARGET / "hf").glob("tokenizer*")):
            shutil.copy(file, folder)
        script = Path(llama_cpp) / "convert_hf_to_gguf.py"
        flags = ["--outfile", OUT / "mtp-model.gguf", "--outtype", "bf16", "--model-name", "gemma4 assistant"]
        subprocess.run([sys.executable, script, folder, *flags], check=True)


if __name__ == "__main__":
    main(sys.argv[1])
