"""What the names of published GGUF files say: which are models, and which of them a tag such as Q4_K_M means."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from infer.checkpoints.base import clipped
from infer.checkpoints.gguf import shard_name
from infer.errors import InferError

_FILE = re.compile(r"(?P<name>.+?)(-\d{5}-of-(?P<count>\d{5}))?(?P<suffix>\.gguf)", re.IGNORECASE)
_CUT_FILE = re.compile(r"\.gguf(\.part\d+of\d+|-split-[a-z]+)$", re.IGNORECASE)
"""A piece of a file that was cut at any byte, which is how large models were uploaded before GGUF had shards."""

_QUANTIZATION = re.compile(
    r"(?:[ipt]{0,2}q\d[a-z]{0,3}(?:[-_.][01])?(?:[-_.](?:k[a-z]{0,2}|nl|x{0,2}[sml]|p)|_[gr]?\d+)*"
    r"|(?:bf|fp?|mxfp|nvfp)(?:4|8|16|32))(?![^\W_])"
)
_WORD = re.compile(rf"{_QUANTIZATION.pattern}|[^\W_]+")

_TOWER_WORDS = frozenset({"mmproj", "projector"})
_ADAPTER_WORDS = frozenset({"lora", "adapter"})
_COMPANION_WORDS = _ADAPTER_WORDS | {
    *("mtp", "eagle", "eagle3", "dflash", "dspark", "draft", "drafter", "assistant"),
    *("tokenizer", "vocab", "vocoder", "encoder", "audiodecoder", "vision"),
}
"""Words that mark a companion file, such as a draft model, unless they are part of the model's own name."""
_DRAFT_WORDS = frozenset({"draft", "drafter"})
"""A draft may be a complete small model, which no header tells from the model that it serves."""
_METHOD_WORDS = frozenset({"ud", "i1", "i", "imat", "imatrix", "qat", "unquantized", "quantized", "mtp"})
"""Words that say how a file was made, and not which model it is."""
_EMPTY_WORDS = _TOWER_WORDS | {"model", "gguf", "ggml", "hf", "unsloth"}

_USUAL_TAGS = ("Q4_K_M", "Q8_0")
"""What llama.cpp takes when no tag is given, so that one download serves both programs."""


def words_of(name: str) -> tuple[str, ...]:
    """A name's words, in lower case. A quantisation is one word however it is spelt: Q4_K_M and q4-k-m are `q4km`."""
    words = (re.sub(r"[-_.]", "", word) for word in _WORD.findall(name.lower()))
    return tuple({"fp16": "f16", "fp32": "f32"}.get(word, word) for word in words)


def quantization_in(name: str) -> str | None:
    """The word for the quantisation that a name states."""
    return next((word for word in reversed(words_of(name)) if _is_quantization(word)), None)


def identity_of(name: str) -> str:
    """Which model a name stands for, whatever its quantisation and spelling. Empty, for a name such as `model-f16`."""
    passed_over = _METHOD_WORDS | _EMPTY_WORDS
    return "".join(word for word in words_of(name) if word not in passed_over and not _is_quantization(word))


@dataclass(frozen=True)
class GGUFName:
    """One GGUF file in a listing, or one set of shards."""

    name: str
    """Its path, without the shard's number and the suffix."""
    files: tuple[str, ...]
    """All the shards that it should have, whether or not the listing has them."""

    @property
    def folder(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def stem(self) -> str:
        return self.name.rpartition("/")[2]

    @cached_property
    def words(self) -> tuple[str, ...]:
        return words_of(self.name)

    @cached_property
    def identity(self) -> str:
        return identity_of(self.stem)

    @property
    def names_a_model(self) -> bool:
        return any(identity_of(word) for word in words_of(self.stem) if word not in _COMPANION_WORDS)

    @property
    def is_tower(self) -> bool:
        return "mmproj" in self.stem.lower() or not _TOWER_WORDS.isdisjoint(self.words)

    @property
    def is_adapter(self) -> bool:
        return not _ADAPTER_WORDS.isdisjoint(self.words)

    @property
    def is_importance_matrix(self) -> bool:
        """Models that were quantised with one have the same word in their names, beside their quantisation."""
        words = words_of(self.stem)
        return "imatrix" in words and (words[0] == "imatrix" or not quantization_in(self.name))

    @property
    def companion_marks(self) -> set[str]:
        """Its companion words. A leading one also counts as `word-`: `mtp-m` is a draft, and `m-MTP` includes one."""
        in_front = {*words_of(self.folder), *words_of(self.stem)[:1]} & _COMPANION_WORDS
        return set(self.words) & _COMPANION_WORDS | {f"{word}-" for word in in_front}


def ggufs_in(files: Iterable[str]) -> list[GGUFName]:
    """Every GGUF in a listing. If one is there both unsplit and in shards, the complete form with fewer files wins."""
    present = set(files)
    forms: dict[str, dict[int, tuple[str, ...]]] = {}
    for file in sorted(present):
        parts = _FILE.fullmatch(file)
        if not parts or file.rpartition("/")[2].startswith(".") or file.startswith(".cache/"):
            continue
        count = int(parts["count"] or 0)
        by_count = forms.setdefault(parts["name"], {})
        if count not in by_count:
            unsplit = parts["name"] + parts["suffix"]
            by_count[count] = tuple(shard_name(unsplit, number, count) for number in range(1, count + 1)) or (file,)
    return [
        GGUFName(name, min(by_count.values(), key=lambda form: (not present.issuperset(form), len(form))))
        for name, by_count in forms.items()
    ]


def models_among(ggufs: Iterable[GGUFName], tag: str = "", home: str = "") -> list[GGUFName]:
    """The GGUFs that are not towers, importance matrices, drafts or adapters. A tag may ask for the last two by name.

    `home` is the name of their repository or folder. A word of that name does not mark a companion.
    """
    candidates = [each for each in ggufs if not each.is_tower and not each.is_importance_matrix]
    if not candidates:
        return []
    # A word that is in every name is the model's own. A name such as `ggml-model-f16` has no say in that.
    named = [each for each in candidates if each.names_a_model]
    allowed = set.intersection(*(each.companion_marks for each in candidates))
    if named:
        allowed |= set.intersection(*(each.companion_marks for each in named)) & _COMPANION_WORDS
    allowed |= GGUFName(home, ()).companion_marks
    allowed |= {mark for word in words_of(tag) for mark in (word, f"{word}-")}
    return [each for each in candidates if each.companion_marks <= allowed]


def choose_gguf(repo: str, files: Collection[str], tag: str | None) -> GGUFName:
    """The GGUF in a repository's listing that a tag means, or with no tag the usual one. `repo` is its hub id."""
    ggufs = ggufs_in(files)
    is_default = tag is None or tag.lower() == "latest"
    models = models_among(ggufs, home=_name_of_repo(repo))
    choices = _by_default(repo, models) if is_default else _by_tag(repo, ggufs, str(tag))
    if len(choices) == 1:
        return choices[0]
    if not choices:
        refuse_cut_files(repo, files, "" if is_default else str(tag))
    if not ggufs:
        raise InferError(
            f"{repo} has no GGUF model, so :{tag} selects nothing. Leave it out, or give a GGUF repository."
        )
    if choices:
        found = f"{len(choices)} GGUF models" + ("" if is_default else f" tagged {tag}")
    else:
        found = "no GGUF model of its own" if is_default else f"no GGUF models tagged {tag}"
    companions = [] if choices or is_default else [each for each in ggufs if _has_run(each.words, words_of(str(tag)))]
    if companions:
        found += f", only what seems to serve a model ({_as_tags(companions)})"
    listed = _as_tags(choices or models or ggufs)
    raise InferError(f"{repo} has {found}. Write {repo}:TAG, where TAG is one of these or its ending: {listed}.")


def refuse_cut_files(repo: str, files: Iterable[str], tag: str = "") -> None:
    """Say so if the model with a tag is published only in pieces that are not GGUF files themselves."""
    for file in sorted(files):
        if _CUT_FILE.search(file) and _has_run(words_of(file), words_of(tag)):
            raise InferError(
                f"{repo} has {clipped(file)}, a piece of a file that was cut up for the upload. "
                "Download the pieces, join them in order with `cat`, and give the path of the result."
            )


def _by_default(repo: str, models: Sequence[GGUFName]) -> list[GGUFName]:
    own = list(models)
    if any(each.identity == _identity_of_repo(repo) for each in models):
        own = [each for each in models if each.identity in (_identity_of_repo(repo), "")]
    if len(own) < 2:
        return own
    usual = _tagged(repo, own, words_of(_USUAL_TAGS[0]))
    if usual:
        return usual
    # Without that convention to go by, a quantisation is chosen only among files of one model.
    identities = {each.identity for each in own} - {""}
    shortest = min(identities, key=len, default="")
    quantizations = {quantization for each in own if (quantization := quantization_in(each.name))}
    if not quantizations or not all(identity.startswith(shortest) for identity in identities):
        return own
    nearest = min(quantizations, key=_distance_from_four_bits)
    return _tagged(repo, own, words_of(_USUAL_TAGS[1])) or _tagged(repo, own, (nearest,))


def _by_tag(repo: str, ggufs: Sequence[GGUFName], tag: str) -> list[GGUFName]:
    """A full path or name means that file, whatever it is. Any other tag is looked for among the models."""
    parts = _FILE.fullmatch(tag)
    name = parts["name"] if parts else tag
    return (
        [each for each in ggufs if each.name == name]
        or [each for each in ggufs if each.name.lower() == name.lower()]
        or _uppermost([each for each in ggufs if each.stem.lower() == name.lower()])
        or _tagged(repo, models_among(ggufs, name, _name_of_repo(repo)), words_of(name))
        or _tagged(repo, [each for each in ggufs if _header_can_tell(each)], words_of(name))
    )


def _header_can_tell(gguf: GGUFName) -> bool:
    """Whether a supposed companion may be a model, as `m-LoRA-merged` is, and would be refused if it were not."""
    is_surely_one = any(mark.endswith("-") or mark in _DRAFT_WORDS for mark in gguf.companion_marks)
    return not (is_surely_one or gguf.is_tower or gguf.is_importance_matrix)


def _tagged(repo: str, models: Sequence[GGUFName], wanted: tuple[str, ...]) -> list[GGUFName]:
    """The models that have a tag's words in a row, less those that are only variants of another of them."""
    matches = _uppermost([each for each in models if wanted and _has_run(each.words, wanted)])
    matches = [each for each in matches if each.identity == _identity_of_repo(repo)] or matches
    announced = set(words_of(repo)) & _METHOD_WORDS  # The model of a QAT repository is the QAT file.
    matches = [each for each in matches if announced <= set(each.words)] or matches
    return [each for each in matches if not any(_is_variant(each, plain) for plain in matches)]


def _is_variant(model: GGUFName, plain: GGUFName) -> bool:
    """Whether a name is another with a method (`m-UD-Q4_K_M`), a second format (`m-f16_q8_0`) or an ending."""
    own = words_of(model.stem)
    other = words_of(plain.stem)
    if len(own) <= len(other) or identity_of(model.folder) != identity_of(plain.folder):
        return False
    has_ending = own[: len(other)] == other and bool(other) and _is_quantization(other[-1])
    added = set(own) - set(other) - _METHOD_WORDS
    adds_formats = bool(quantization_in(plain.stem)) and all(map(_is_quantization, added))
    return has_ending or (set(other) < set(own) and (not added or adds_formats))


def _uppermost(ggufs: Sequence[GGUFName]) -> list[GGUFName]:
    """Drop the copies that have the same name in a deeper folder, such as `old`."""
    depths: dict[str, int] = {}
    for each in ggufs:
        depth = each.name.count("/")
        depths[each.stem] = min(depth, depths.get(each.stem, depth))
    return [each for each in ggufs if each.name.count("/") == depths[each.stem]]


def _has_run(words: Sequence[str], wanted: Sequence[str]) -> bool:
    return any(words[start : start + len(wanted)] == wanted for start in range(len(words)))


def _is_quantization(word: str) -> bool:
    """Whether a word from `words_of`, which has no separators left, names a quantisation."""
    return bool(re.fullmatch(r"[ipt]{0,2}q\d[a-z0-9]{0,6}|(bf|fp?|mxfp|nvfp)(4|8|16|32)", word))


def _distance_from_four_bits(quantization: str) -> tuple[int, int, bool, str]:
    """A sort key. A tie goes to more bits, and then to ggml's plain formats, which are the fastest."""
    digits = re.sub(r"^\D+", "", quantization)
    bits = int(digits[0] if "q" in quantization else digits)
    return abs(bits - 4), -bits, not quantization.startswith("q"), quantization


def _name_of_repo(repo: str) -> str:
    return repo.partition("@")[0].partition("/")[2]


def _identity_of_repo(repo: str) -> str | None:
    return identity_of(_name_of_repo(repo)) or None


def _as_tags(ggufs: Sequence[GGUFName]) -> str:
    stems = [each.stem for each in ggufs]
    are_distinct = len(set(stems)) == len(stems)
    return clipped(", ".join(stems if are_distinct else [each.name for each in ggufs]), 4000)
