"""Listings in the manner of the publishers of GGUF files, and the model that a reader of each would mean."""

import pytest

from infer.checkpoints.gguf_names import choose_gguf
from infer.errors import InferError


def listing(text):
    return [f"{name}.gguf" for name in text.split()]


GGML_ORG = listing("""g-it-BF16 g-it-Q8_0 g-it-Q4_0 mtp-g-it-Q8_0 mtp-g-it-Q4_0 mtp-g-it-Q5_0 dflash-g-it-Q8_0
    eagle3-g-it-Q8_0 dspark-g-it-BF16 mmproj-g-it-Q8_0""")
UNSLOTH = listing("""m-Q4_K_S m-UD-Q4_K_M m-UD-Q4_K_XL m-Q6_K m-UD-Q6_K m-UD-Q6_K_XL m-Q8_0 m-MXFP4_MOE m-IQ4_XS
    m-UD-TQ1_0 BF16/m-BF16-00001-of-00002 BF16/m-BF16-00002-of-00002 MTP/m-Q8_0-MTP MTP/m-BF16-MTP mtp-m
    mmproj-BF16 imatrix_unsloth""")
BARTOWSKI = listing("""Org_m-Q4_K_M Org_m-Q4_K_L Org_m-Q4_0 Org_m-Q4_0_4_4 Org_m-Q4_0_8_8 Org_m-Q6_K Org_m-Q6_K_L
    Org_m-imatrix Org_m-Q8_0/Org_m-Q8_0-00001-of-00001 mmproj-Org_m-f16""")
MRADERMACHER = listing("m.i1-Q4_K_M m.i1-IQ4_XS m.i1-Q2_K m.i1-Q2_K_S m.imatrix m.mmproj-Q8_0")
QWEN = listing("""q2.5-7b-fp16 q2.5-7b-q4_k_m q2.5-7b-q4_k_m-00001-of-00002 q2.5-7b-q4_k_m-00002-of-00002
    q2.5-7b-q8_0-00001-of-00002 q2.5-7b-q8_0-00001-of-00003 q2.5-7b-q8_0-00002-of-00003 q2.5-7b-q8_0-00003-of-00003""")
LIQUID = listing("L-F16 L-Q4_K_M L-Q4_K_M-hip-optimized vocoder-L-F16 tokenizer-L-F16")
PRISM = listing("T-27B-F16 T-27B-Q2_0 T-27B-Q2_0_g64 T-27B-PQ2_0 T-27B-PQ2_0-mtp T-27B-dspark-Q4_1 T-27B-mmproj-Q8_0")
APEX = listing("m-APEX-Compact m-APEX-I-Compact m-APEX-I-Mini")

CHOICES = [
    (GGML_ORG, None, "g-it-Q8_0"),
    (GGML_ORG, "latest", "g-it-Q8_0"),
    (GGML_ORG, "q4_0", "g-it-Q4_0"),
    (GGML_ORG, "BF16", "g-it-BF16"),
    (GGML_ORG, "mtp-g-it-Q4_0", "mtp-g-it-Q4_0"),
    (GGML_ORG, "mmproj-g-it-Q8_0.gguf", "mmproj-g-it-Q8_0"),
    (UNSLOTH, None, "m-UD-Q4_K_M"),
    (UNSLOTH, "Q4_K_XL", "m-UD-Q4_K_XL"),
    (UNSLOTH, "Q6_K", "m-Q6_K"),
    (UNSLOTH, "UD-Q6_K", "m-UD-Q6_K"),
    (UNSLOTH, "Q8_0", "m-Q8_0"),
    (UNSLOTH, "MXFP4", "m-MXFP4_MOE"),
    (UNSLOTH, "TQ1_0", "m-UD-TQ1_0"),
    (UNSLOTH, "BF16", "BF16/m-BF16-00001-of-00002"),
    (UNSLOTH, "BF16/m-BF16-00002-of-00002.gguf", "BF16/m-BF16-00001-of-00002"),
    (BARTOWSKI, None, "Org_m-Q4_K_M"),
    (BARTOWSKI, "Q4_0", "Org_m-Q4_0"),
    (BARTOWSKI, "Q4_0_8_8", "Org_m-Q4_0_8_8"),
    (BARTOWSKI, "Q6_K", "Org_m-Q6_K"),
    (BARTOWSKI, "Q8_0", "Org_m-Q8_0/Org_m-Q8_0-00001-of-00001"),
    (MRADERMACHER, None, "m.i1-Q4_K_M"),
    (MRADERMACHER, "i1-Q2_K", "m.i1-Q2_K"),
    (QWEN, "F16", "q2.5-7b-fp16"),
    (QWEN, "Q4_K_M", "q2.5-7b-q4_k_m"),
    (QWEN, "Q8_0", "q2.5-7b-q8_0-00001-of-00003"),
    (LIQUID, None, "L-Q4_K_M"),
    (LIQUID, "hip-optimized", "L-Q4_K_M-hip-optimized"),
    (LIQUID, "F16", "L-F16"),
    (PRISM, None, "T-27B-Q2_0"),
    (PRISM, "Q2_0_g64", "T-27B-Q2_0_g64"),
    (PRISM, "PQ2_0", "T-27B-PQ2_0"),
    (PRISM, "PQ2_0-mtp", "T-27B-PQ2_0-mtp"),
    (APEX, "Compact", "m-APEX-Compact"),
    (APEX, "I-Compact", "m-APEX-I-Compact"),
    (listing("Bonsai-8B Bonsai-8B-Q1_0"), None, "Bonsai-8B-Q1_0"),
    (listing("g-4-E2B_q4_0-it g-4-E2B-it-mmproj"), "Q4_0", "g-4-E2B_q4_0-it"),
    (listing("m-Q4_0 m-qat-Q4_0"), "Q4_0", "m-Q4_0"),
    (listing("m-Q4_0 m-qat-Q4_0"), "QAT-Q4_0", "m-qat-Q4_0"),
    (listing("m-q4-k-m m-q4-k-s m-q4-k"), "Q4_K_M", "m-q4-k-m"),
    (listing("m-q4-k-m m-q4-k-s m-q4-k"), "Q4_K", "m-q4-k"),
    (listing("m_Q4KM m_Q8_0"), None, "m_Q4KM"),
    (listing("m-Q2_K m-Q5_K_M ggml-model-f16"), None, "m-Q5_K_M"),
    (listing("m-IQ4_XS m-Q4_0 m-Q6_K"), None, "m-Q4_0"),
    (listing("m-f32 m-f16"), None, "m-f16"),
    (listing("m-Q4_K_M-imatrix m-Q8_0 imatrix"), None, "m-Q4_K_M-imatrix"),
    (listing("m-MTP-Q4_K_M m-MTP-Q8_0 mtp-m-Q8_0"), "Q8_0", "m-MTP-Q8_0"),
    (listing("Eagle-7B-Q4_K_M Eagle-7B-Q8_0"), None, "Eagle-7B-Q4_K_M"),
    (listing("Code-Assistant-Q4_K_M ggml-model-f16"), None, "Code-Assistant-Q4_K_M"),
    (listing("model-Q8_0 model-dflash-Q8_0 model-mtp-Q8_0"), "Q8_0", "model-Q8_0"),
    (listing("model-Q8_0 eagle3-m-Q8_0"), "Q8_0", "model-Q8_0"),
    (listing("m-F16 m-LoRA-merged-Q4_K_M"), "Q4_K_M", "m-LoRA-merged-Q4_K_M"),
    (listing("m-Q8_0 m-MTP-Q4_K_M"), "Q4_K_M", "m-MTP-Q4_K_M"),
    (listing("m-q8_0 m-bf16_q8_0 m-f16_q8_0"), "q8_0", "m-q8_0"),
    (listing("m-q8_0 m-bf16_q8_0 m-f16_q8_0"), "f16_q8_0", "m-f16_q8_0"),
    (listing("m-F16 m-LoRA-F16"), "F16", "m-F16"),
    (listing("m-Q8_0 old/m-Q8_0"), "Q8_0", "m-Q8_0"),
    (listing("m-Q8_0 old/m-Q8_0"), "old/m-Q8_0", "old/m-Q8_0"),
    (listing("Q4_K_M/model Q8_0/model"), "Q8_0", "Q8_0/model"),
]


@pytest.mark.parametrize(("files", "tag", "meant"), CHOICES, ids=[f"{tag} {meant}" for _, tag, meant in CHOICES])
def test_the_model_that_is_meant_is_chosen_in_any_order(files, tag, meant):
    for ordered in (files, files[::-1]):
        assert choose_gguf("org/repo", ordered, tag).files[0] == f"{meant}.gguf"


def test_the_repositorys_name_settles_which_model_is_its_own():
    files = listing("Seer-4B-Q4_K_M Seer-4B-Instruct-Q4_K_M Seer-4B-qat-Q4_K_M")
    assert choose_gguf("org/Seer-4B-GGUF", files, None).name == "Seer-4B-Q4_K_M"
    assert choose_gguf("org/seer-4b-instruct-gguf@v1", files, None).name == "Seer-4B-Instruct-Q4_K_M"
    assert choose_gguf("org/Seer-4B-qat-GGUF", files, None).name == "Seer-4B-qat-Q4_K_M"


@pytest.mark.parametrize(
    ("files", "tag", "choices"),
    [
        (listing("m-4B-Q4_K_M m-4B-Instruct-Q4_K_M m-4B-Q8_0"), None, ["m-4B-Instruct-Q4_K_M", "m-4B-Q4_K_M"]),
        (listing("m-1B-Q8_0 m-8B-Q4_0"), None, ["m-1B-Q8_0", "m-8B-Q4_0"]),
        (listing("m-Q8_0-v1 m-Q8_0-v2"), "Q8_0", ["m-Q8_0-v1", "m-Q8_0-v2"]),
        (listing("v1/m-Q8_0 v2/m-Q8_0"), "Q8_0", ["v1/m-Q8_0", "v2/m-Q8_0"]),
        (GGML_ORG, "Q5_0", ["g-it-BF16", "g-it-Q4_0", "g-it-Q8_0"]),
        (listing("m-Q8_0 m-draft-Q4_0"), "Q4_0", ["m-Q8_0"]),
        (listing("m-BF16 m-IQ4_XS m-Q4_K_M"), "F16", ["m-BF16", "m-IQ4_XS", "m-Q4_K_M"]),
        (listing("m-Q4_K_M m-Q4_K_S"), "Q4_K", ["m-Q4_K_M", "m-Q4_K_S"]),
        (listing("m-PQ2_0 m-Q2_0_g64"), "Q2_0", ["m-PQ2_0", "m-Q2_0_g64"]),
        (APEX, None, ["m-APEX-Compact", "m-APEX-I-Compact", "m-APEX-I-Mini"]),
    ],
)
def test_a_true_ambiguity_lists_choices_that_each_work_as_a_tag(files, tag, choices):
    with pytest.raises(InferError) as caught:
        choose_gguf("org/repo", files, tag)
    assert str(caught.value).endswith(f": {', '.join(choices)}.")
    assert [choose_gguf("org/repo", files, choice).name for choice in choices] == choices


@pytest.mark.parametrize("piece", ["m.Q8_0.gguf.part1of2", "m.Q8_0.gguf-split-a"])
def test_a_file_that_was_cut_up_for_the_upload_is_explained(piece):
    with pytest.raises(InferError, match="join them"):
        choose_gguf("org/repo", ["m.Q4_K_M.gguf", piece], "Q8_0")


@pytest.mark.parametrize(
    ("name", "files", "tag", "meant"),
    [
        ("my-assistant", "my-assistant-Q4_K_M my-assistant-Q8_0 Base.F16", None, "my-assistant-Q4_K_M"),
        ("my-assistant", "my-assistant-Q4_K_M Base.Q4_K_M", "Q4_K_M", "my-assistant-Q4_K_M"),
        ("m-MTP", "m-Q8_0 mtp-m-Q8_0", "Q8_0", "m-Q8_0"),
        ("m-8B", "m-8B-Q8_0 m-8B-Q4_0 m-0.6B-Q4_K_M", None, "m-8B-Q8_0"),
        ("m-8B", "m-8B-F16 ggml-model-Q4_K_M", None, "ggml-model-Q4_K_M"),
        ("m-lora", "m-lora-F16 unsloth.Q4_K_M", None, "unsloth.Q4_K_M"),
    ],
)
def test_another_model_in_a_repository_is_not_taken_for_its_own(name, files, tag, meant):
    assert choose_gguf(f"org/{name}-GGUF", listing(files), tag).name == meant
