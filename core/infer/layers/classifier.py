"""What a cross-encoder adds to an encoder: a token type for each text, and a classifier that scores the pair."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, field_validator

from infer.checkpoints import Checkpoint
from infer.graph.builder import Step, Tensor
from infer.graph.ir import Weight
from infer.layers.functions import columns
from infer.ops import Elementwise
from infer.ops.gather import EmbedTokenTypes
from infer.weights import Name, Weights

CLASSIFIER = Name("score.weight", "cls.output.weight", ("outputs", "inputs"), precision="full")
LABELS_KEY = "classifier.output_labels"


class Classifier(BaseModel):
    """The last layer of a reranker. With two labels, the score is the log-odds of `yes`, or else of the second."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    labels: tuple[str, ...]
    inputs: int = 0
    """The width of the pooled vector, which is known once the forward has run."""

    @field_validator("labels")
    @classmethod
    def _is_one_score(cls, labels: tuple[str, ...]) -> tuple[str, ...]:
        if len(labels) not in (1, 2):
            raise ValueError("only rerankers are run, and their classifiers have one label or two")
        return labels

    @staticmethod
    def gather(checkpoint: Checkpoint, values: Mapping[str, Any]) -> dict[str, Any] | None:
        """The values to validate, or None if the model has no classifier."""
        if checkpoint.convention == "gguf":
            if CLASSIFIER.gguf not in checkpoint.tensors and values.get("pooling_type") != 4:
                return None
            return {"labels": values.get(LABELS_KEY) or ["LABEL_0"]}
        if "ForSequenceClassification" not in str(values.get("architectures")):
            return None
        named = values.get("id2label")
        if isinstance(named, dict):
            return {"labels": [named[number] for number in sorted(named)]}
        return {"labels": ["LABEL_0"] if values.get("num_labels") == 1 else ["LABEL_0", "LABEL_1"]}

    @property
    def outputs(self) -> int:
        return len(self.labels)


def classify(x: Tensor, w: Weights, settings: Classifier) -> Tensor:
    """A pooled vector to one score."""
    logits: Tensor = x @ w.at(0, settings.model_copy(update={"inputs": x.width})).classifier
    if settings.outputs == 1:
        return logits
    relevant = 0 if settings.labels[0].lower() == "yes" else 1
    return columns(logits, relevant, 1).apply(Elementwise(operator.sub), columns(logits, 1 - relevant, 1))


def embed_token_types(step: Step, table: Weight) -> Tensor:
    """Row 1 of a [types, width] table for a pair's second text, if it has that row, and otherwise row 0."""
    return step.apply(EmbedTokenTypes(table.stored.shape[1]), table)[0]
