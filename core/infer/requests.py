"""From a prompt and a user's options to a generation."""

from __future__ import annotations

from collections.abc import Mapping

from infer.engine.generation import Generation
from infer.engine.options import resolve
from infer.errors import UsageError
from infer.prompts import Prompt, Prompts
from infer.text.reply import Reader


def generation_for(
    prompts: Prompts, prompt: Prompt, given: Mapping[str, object], defaults: Mapping[str, object]
) -> Generation:
    options, tokenizer = resolve(given, defaults), prompts.tokenizer
    if not prompt.ids:
        raise UsageError("the prompt is empty, and the model has no token to start from. Give some text.")
    prompts.refuse_unknown_ids("logit_bias", options.logit_bias)
    reader, ends = Reader(tokenizer, prompt.ids, options.stop), () if options.ignore_eos else tokenizer.end_ids
    generation = Generation(prompt.ids, options, prompts.context, reader, ends, None, prompt.media)
    if prompt.history is not None:
        generation.marks = {min(prompt.history, len(prompt.ids) - 1)}
    return generation
