"""Ollama's folder, laid out as Ollama lays it out."""

import hashlib
import json
from pathlib import Path

import pytest

import infer
import infer_ollama.manifests
from infer.library import Defaults
from oracle_cases import MODELS, edited_gguf

LLAMA = (MODELS / "llama/model.gguf").read_bytes()
HI = [{"role": "user", "content": "Hi"}]
GO_TEMPLATE = "{{ if .System }}({{ .System }}){{ end }}[{{ .Prompt }}]"


def blob(content, folder="ollama"):
    data = (
        content
        if isinstance(content, bytes)
        else (content if isinstance(content, str) else json.dumps(content)).encode()
    )
    digest = hashlib.sha256(data).hexdigest()
    Path(folder, "blobs").mkdir(parents=True, exist_ok=True)
    Path(folder, "blobs", f"sha256-{digest}").write_bytes(data)
    return {"digest": f"sha256:{digest}", "size": len(data)}


def manifest(config=None, folder="ollama", **layers):
    listed = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", **blob(each, folder)} for kind, each in layers.items()
    ]
    return {"schemaVersion": 2, "config": blob(config or {}, folder), "layers": listed}


def add(name, content, tree="ollama/manifests/registry.ollama.ai"):
    file = Path(tree, name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content))
    return file


def everything():
    return {file: (file.stat().st_mtime_ns, file.stat().st_size) for file in Path("ollama").rglob("*")}


@pytest.fixture
def no_template(tmp_path):
    return edited_gguf(MODELS / "llama/model.gguf", tmp_path / "plain", {"tokenizer.chat_template": None}).read_bytes()


def test_a_model_runs_where_it_lies_with_its_system_text_and_parameters(run, library):
    parameters = {"num_ctx": 77, "num_predict": 2, "repeat_penalty": 1.1, "seed": -1, "stop": ["zz"], "mirostat": 2}
    file = add("library/tiny/latest", manifest(model=LLAMA, system="Be kind.", params=parameters, template=GO_TEMPLATE))
    before = everything()
    (model,) = library.models()
    assert (model.name, model.digest) == ("tiny:latest", hashlib.sha256(file.read_bytes()).hexdigest())
    assert model.nbytes == sum(layer["size"] for layer in json.loads(file.read_text())["layers"])
    assert model.settings == {"context": 77}
    assert model.defaults.options == {"max_tokens": 2, "repetition_penalty": 1.1, "stop": ("zz",)}
    answered = run("-m", "tiny", "--backend", "reference", "--json", "Hi")
    # The file's own template comes before Ollama's.
    prompt = infer.load_tokenizer(MODELS / "llama/hf").encode_chat([{"role": "system", "content": "Be kind."}, *HI])
    assert answered.json["usage"] == {"prompt_tokens": len(prompt), "completion_tokens": 2, "cached_tokens": 0}
    assert "mirostat" in answered.err
    run("rm", "tiny").failed(1, "ollama rm tiny:latest")
    assert everything() == before


def test_names_from_other_users_and_hosts_never_hide_a_hub_id(library):
    add("someone/tiny/1b", manifest(model=LLAMA))
    add("org/repo/Q4_K_M", manifest(model=LLAMA), "ollama/manifests/hf.co")
    assert [model.name for model in library.models()] == ["hf.co/org/repo:Q4_K_M", "ollama.com/someone/tiny:1b"]
    assert library.find("someone/tiny:1b").store == "ollama"
    assert infer.load_tokenizer("ollama.com/someone/tiny:1b") and infer.load_tokenizer("hf.co/org/repo:q4_k_m")
    with pytest.raises(infer.InferError, match="cannot download someone/tiny"):
        infer.load_tokenizer("someone/tiny:1b")


def test_a_later_manifest_comes_first_and_may_list_one_for_each_runner(library):
    add("library/tiny/latest", manifest(model=LLAMA, system="Old."))
    absent = {"digest": "sha256:" + "0" * 64, "runner": "llamacpp"}
    runners = [manifest(tensor=b"?") | {"runner": "mlx"}, absent, blob(manifest(model=LLAMA, system="New."))]
    add("library/tiny/latest", {"manifests": runners}, "ollama/manifests-v2/ollama.com")
    assert [model.defaults for model in library.models()] == [Defaults("New.")]


def test_the_users_folder_and_the_services_are_both_listed(library, monkeypatch, tmp_path):
    monkeypatch.delenv("OLLAMA_MODELS")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr(infer_ollama.manifests, "_SERVICE_FOLDERS", ["service", "absent"])
    for name, folder in {"mine": ".ollama/models", "shared": "service"}.items():
        add(f"library/{name}/latest", manifest(folder=folder, model=LLAMA), f"{folder}/manifests/registry.ollama.ai")
    assert [model.name for model in library.models()] == ["mine:latest", "shared:latest"]


def test_a_model_that_cannot_run_says_why_and_harms_no_other(library):
    outside = {"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:../../m.gguf"}]}
    missing = {"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:" + "1" * 64}]}
    faulty = {
        "cloud": manifest({"remote_host": "x"}),
        "MESSAGE": manifest(model=LLAMA, messages=HI),
        "digest": outside,
        "read": missing,
        "object": [],
        "form": {"layers": 5},
        "top_k": manifest(model=LLAMA, params={"top_k": "many"}),
    }
    for cause, content in {**faulty, "good": manifest(model=LLAMA)}.items():
        add(f"library/{cause}/latest", content)
    assert [model.name for model in library.models()] == ["good:latest"]
    for cause in faulty:
        assert library.find(cause).problem.count(cause) > 1


def test_a_file_with_no_template_takes_ollamas_or_is_refused_by_name(no_template, run):
    add("library/go/latest", manifest(model=no_template, template=GO_TEMPLATE, system="S"))
    assert infer.load_tokenizer("go").render_chat(HI) == "(S)[Hi]"
    add("library/coded/latest", manifest({"renderer": "gemma4"}, model=no_template, template="{{ .Prompt }}"))
    flags = "-m", "coded", "--backend", "reference", "--max-tokens", 1
    run(*flags, "Hi").failed(1, "renderer 'gemma4'", "--chat-template")
    assert run(*flags, "--raw", "Hi").status == run(*flags, "--chat-template", "{{ messages }}", "Hi").status == 0


def test_a_projector_is_used_where_the_architecture_takes_images():
    model, tower = ((MODELS / "qwen3vl" / name).read_bytes() for name in ("model.gguf", "mmproj.gguf"))
    add("library/sees/latest", manifest(model=model, projector=tower))
    add("library/llava/latest", manifest(model=LLAMA, projector=tower))
    with infer.load("sees", "reference") as sees, infer.load("llava", "reference") as llava:
        assert Path(sees.settings.mmproj).read_bytes() == tower and llava.settings.mmproj is None
