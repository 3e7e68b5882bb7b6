"""Fill-in-the-middle: a model's tokens for it, and the prompt that asks for the text between a prefix and a suffix."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from infer.text.vocabulary import Vocabulary


class _Spelling(NamedTuple):
    """The names of the tokens that come before the prefix, before the suffix, and before the model's answer."""

    prefix: str
    suffix: str
    middle: str | None
    is_suffix_first: bool = False


_SPELLINGS = (
    _Spelling("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma and Granite 4.
    _Spelling("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, and Granite before 4.
    _Spelling("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder.
    _Spelling("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek.
    _Spelling("▁<PRE>", "▁<SUF>", "▁<MID>"),  # CodeLlama.
    _Spelling("<PRE>", "<SUF>", "<MID>"),
    _Spelling("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM.
    _Spelling("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon.
    _Spelling("[PREFIX]", "[SUFFIX]", None, is_suffix_first=True),  # Codestral goes straight on from the prefix.
    _Spelling("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", is_suffix_first=True),  # Seed-Coder.
)
_REPOSITORY_NAMES = ("<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>", "<fim-repo>", "<REPO>")
_FILE_SEPARATORS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_OTHER_ENDS = (
    *("▁<EOT>", "<EOT>", "<|EOT|>", "<|endoftext|>", "<|end_of_text|>", "[MIDDLE]"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<filename>", "<|filename|>", "<|reponame|>"),
)

# These three are llama.cpp's, so that an editor gets the same prompt from either server.
_REPOSITORY = "myproject\n"
_EDITED_FILE = "filename\n"
_SNIPPET = "\n\n--- snippet ---\n\n"

_CHARACTERS_PER_TOKEN = 8
"""Code has fewer. A text is cut to so many for each token that there is room for, before it is encoded."""


@dataclass(frozen=True)
class InfillPrompt:
    """A prompt that has been fitted into a number of tokens."""

    ids: list[int]
    shared_tokens: int
    """So many of the ids come before the edited file, and stay the same while someone types in it."""
    is_truncated: bool


class InfillFormat:
    """Lays out prompts as a model was trained to fill in the middle. A text that spells a marker stays text."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        markers: Mapping[str, int],
        start: Sequence[int],
        ends: Set[int],
        *,
        is_suffix_first: bool,
    ) -> None:
        """`markers` has the id for each role that the model has a token for. Every prompt begins with `start`."""
        self._vocabulary = vocabulary
        self._markers = markers
        self._start = list(start)
        self._is_suffix_first = is_suffix_first
        self._implies_space = vocabulary.encode("a") != vocabulary.encode_inside("a")
        self.end_ids = frozenset({*ends, *markers.values(), *_ids_of(vocabulary, _OTHER_ENDS)})
        """The ids that end a fill. A model that writes a marker has gone on to another file or gap."""

    @classmethod
    def find(
        cls, vocabulary: Vocabulary, declared: Mapping[str, int], start: Sequence[int], ends: Set[int]
    ) -> InfillFormat | None:
        """The format of a vocabulary, if it has one. The ids that its file has `declared` go before any spelling."""
        known = _spelled(vocabulary, {"repository": _REPOSITORY_NAMES, "separator": _FILE_SEPARATORS})
        for spelling in _SPELLINGS:
            names = {"prefix": spelling.prefix, "suffix": spelling.suffix, "middle": spelling.middle}
            spelled = _spelled(vocabulary, {role: [name] for role, name in names.items() if name})
            markers = {**known, **spelled, **declared}
            if spelling.middle is None:
                markers.pop("middle", None)
            is_whole = all(role in markers for role, name in names.items() if name)
            if is_whole and markers["prefix"] == spelled.get("prefix"):
                return cls(vocabulary, markers, start, ends, is_suffix_first=spelling.is_suffix_first)
        if declared.keys() >= {"prefix", "suffix", "middle"}:
            return cls(vocabulary, {**known, **declared}, start, ends, is_suffix_first=False)
        return None

    def prompt(self, prefix: str, suffix: str) -> list[int]:
        """The ids that ask for the text between the two."""
        return self._start + self._around_gap(self._encode(prefix, opens_file=True), self._encode(suffix))

    def fitted_prompt(
        self, prefix: str, suffix: str, files: Sequence[tuple[str, str]], most_tokens: int
    ) -> InfillPrompt:
        """As `prompt`, after other files of the repository, which are pairs of a name and a text.

        What does not fit is left out: the earliest files, and then the ends that are furthest from the gap.
        """
        opening = self._start + self._heading("repository", _REPOSITORY)
        heading = self._heading("separator", _EDITED_FILE)
        room = max(most_tokens - len(opening) - len(heading) - len(self._around_gap([], [])), 0)

        most_characters = room * _CHARACTERS_PER_TOKEN
        before = self._encode(prefix[max(len(prefix) - most_characters, 0) :], opens_file=True)
        after = self._encode(suffix[:most_characters])
        is_cut = len(before) + len(after) > room or max(len(prefix), len(suffix)) > most_characters
        after = after[: max(room // 4, room - len(before))]  # The prefix says more, and gets three quarters.
        before = before[max(len(before) + len(after) - room, 0) :]

        kept = self._last_files(files, room - len(before) - len(after))
        shared = opening + [token for file in kept for token in file] + heading
        return InfillPrompt(shared + self._around_gap(before, after), len(shared), is_cut or len(kept) < len(files))

    def _around_gap(self, prefix: list[int], suffix: list[int]) -> list[int]:
        before = [self._markers["prefix"], *prefix]
        after = [self._markers["suffix"], *suffix]
        middle = [self._markers["middle"]] if "middle" in self._markers else []
        return (after + before if self._is_suffix_first else before + after) + middle

    def _last_files(self, files: Sequence[tuple[str, str]], room: int) -> list[list[int]]:
        """The ids of each of the last files, as many as fit whole."""
        kept: list[list[int]] = []
        for name, text in reversed(files):
            if len(name) + len(text) > room * _CHARACTERS_PER_TOKEN:
                break
            ids = (self._heading("separator", f"{name}\n") or self._encode(_SNIPPET)) + self._encode(text)
            room -= len(ids)
            if room < 0:
                break
            kept.append(ids)
        return kept[::-1]

    def _heading(self, role: str, line: str) -> list[int]:
        """A marker with a line after it, or nothing if the model has no such marker."""
        return [self._markers[role], *self._encode(line)] if role in self._markers else []

    def _encode(self, text: str, *, opens_file: bool = False) -> list[int]:
        """Only the start of a file gets the space that SentencePiece implies."""
        if self._implies_space and not opens_file:
            ids = self._vocabulary.encode_inside(text)
        else:
            ids = self._vocabulary.encode(text, parse_special=False)
        # Many files do not mark these tokens as special, so the tokenizer finds them in any text.
        spelled_out = {marker: self._spelled_out(marker) for marker in self.end_ids.intersection(ids)}
        return [each for token in ids for each in spelled_out.get(token, (token,))]

    def _spelled_out(self, marker: int) -> list[int]:
        name = self._vocabulary.piece(marker).continuing.decode(errors="replace")
        return self._vocabulary.encode_inside(name[:-1]) + self._vocabulary.encode_inside(name[-1:])


def _ids_of(vocabulary: Vocabulary, names: Iterable[str]) -> list[int]:
    return [id for id in map(vocabulary.id_of, names) if id is not None]


def _spelled(vocabulary: Vocabulary, names_by_role: Mapping[str, Iterable[str]]) -> dict[str, int]:
    """For each role, the id of the first of its names that is a token."""
    found = {role: _ids_of(vocabulary, names) for role, names in names_by_role.items()}
    return {role: ids[0] for role, ids in found.items() if ids}
