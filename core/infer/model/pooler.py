"""Embedding and reranking: which of the two a model does, and the job that does it for each input."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from infer.engine.prefill_jobs import Embedding, LogOdds, Pooled
from infer.errors import InferError
from infer.model.pooling_inputs import InputEncoder, PoolingInput, PoolingRequest
from infer.model.pooling_settings import (
    PoolingSettings,
    gives_scores,
    names_verdicts,
    pair_template_of,
    settings_source,
)
from infer.model.prompts import Prompts
from infer.settings import Settings
from infer.text.pairs import PairTemplate
from infer.tracing import TracedModel


@dataclass(frozen=True)
class Pooler:
    """What a model needs to embed texts or to rerank documents."""

    settings: PoolingSettings
    template: PairTemplate | None
    reranks: bool
    uses_logits: bool
    """Whether it is a language model, whose score is the log-odds of two tokens."""
    can_chunk: bool
    width: int
    """How many values it gives for each input."""

    @classmethod
    def of(cls, model: TracedModel, settings: Settings) -> Pooler | None:
        """It is None for a model that only writes text."""
        graph = model.graph
        source = settings_source(model)
        template = pair_template_of(model)
        uses_logits = not graph.has_pooling
        if uses_logits and not (template or names_verdicts(source)):
            return None
        own = PoolingSettings.read(source)
        if max(own.true_token_id or 0, own.false_token_id or 0) >= model.config.vocab:
            raise source.unusable("its true_token_id or false_token_id is not in its vocabulary")
        if settings.context:  # The user's own limit takes the place of the publisher's.
            own = own.model_copy(update={"max_seq_length": None})
        reranks = uses_logits or gives_scores(model)
        width = 1 if reranks else min(graph.result.width, own.truncate_dim or graph.result.width)
        return cls(own, template, reranks, uses_logits, not graph.needs_whole_sequence, width)

    def inputs(self, request: PoolingRequest, prompts: Prompts) -> Iterator[PoolingInput]:
        return InputEncoder(request, prompts, self.settings, self.template).inputs()

    def jobs(self, inputs: Iterable[PoolingInput], prompts: Prompts, cache_scope: str) -> Iterator[Pooled]:
        verdicts = self._verdicts(prompts) if self.uses_logits else None
        for each in inputs:
            job: Pooled
            if verdicts:
                job = LogOdds(each.ids, *verdicts, cache_scope)
            elif self.reranks:
                job = Pooled(each.ids, can_chunk=self.can_chunk)
            else:
                job = Embedding(each.ids, can_chunk=self.can_chunk, width=self.width)
            job.second_text = each.second_text
            job.first_pooled = each.first_pooled
            yield job

    def _verdicts(self, prompts: Prompts) -> tuple[int, int | None]:
        """The token that says that a document is relevant, and any that says that it is not."""
        if self.settings.true_token_id is not None:
            return self.settings.true_token_id, self.settings.false_token_id
        yes, no = (prompts.checked(prompts.tokenizer.encode(word)) for word in ("yes", "no"))
        if not len(yes) == len(no) == 1:
            raise InferError("the model's tokenizer has no single tokens for yes and no. Use the model's own files.")
        return yes[0], no[0]
