"""How a reranker is given a query and a document: between special tokens, or in a template."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from infer.text.definition import Definition, stages_of


class PairFrame(NamedTuple):
    """The ids that go before the first text of a pair, between the two, and after the second."""

    before: Sequence[int] = ()
    between: Sequence[int] = ()
    after: Sequence[int] = ()
    has_types: bool = False
    """Whether the second text, and what follows it, has the token type 1."""

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class PairTemplate(NamedTuple):
    """The prompt of a reranker that is a language model. It has `{query}` and `{document}` in their places."""

    text: str
    instructed: str | None = None
    """The same with `{instruction}` too, if users may say what makes a document relevant."""


def pair_frame_of(definition: Definition) -> PairFrame | None:
    """What a definition's post-processor does to a pair. It is None if no `PairFrame` can say that."""
    match [stage for stage in stages_of(definition, "post_processor") if stage.get("type") != "ByteLevel"]:
        case []:
            return PairFrame(has_types=True)
        case [{"type": "RobertaProcessing", "cls": [_, int(first)], "sep": [_, int(separator)]}]:
            return PairFrame([first], [separator, separator], [separator])
        case [{"type": "BertProcessing", "cls": [_, int(first)], "sep": [_, int(separator)]}]:
            return PairFrame([first], [separator], [separator], has_types=True)
        case [{"pair": list(template), "special_tokens": dict(special_tokens)}]:
            return _from_template(template, special_tokens)
    return None


def _from_template(template: list[Definition], special_tokens: Definition) -> PairFrame | None:
    runs: list[list[int]] = [[]]
    texts = ""
    first_types = set[int]()
    second_types = set[int]()
    for item in template:
        ((kind, piece),) = item.items()
        if kind == "Sequence":
            texts += piece["id"]
            runs.append([])
        elif piece["id"] in special_tokens:
            runs[-1] += special_tokens[piece["id"]]["ids"]
        else:
            return None
        (second_types if "B" in texts else first_types).add(piece["type_id"])
    if texts != "AB" or first_types != {0} or second_types not in ({0}, {1}):
        return None
    before, between, after = runs
    return PairFrame(before, between, after, has_types=second_types == {1})
