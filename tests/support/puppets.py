"""A stand-in for a model, which writes what a test tells it to through a real tokenizer and reply parser."""

import numpy as np

from infer.model.prompts import Prompts
from infer.model.requests import generation_for
from infer.text.dialect_choice import TemplateDialects
from infer.text.reply import Chat
from infer_dialects import infer_dialects

DIALECTS = infer_dialects()


def dialects_of(template):
    return TemplateDialects.choose(template, DIALECTS)


class Puppet:
    """A tokenizer, and a model that is only the logits which a test makes up."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.prompts = Prompts("puppet", tokenizer.vocab_size + 5, 4096, tokenizer, None)

    def start(self, prompt=({"role": "user", "content": "Hi"},), start="", **options):
        """`start` is what the template puts at the end of the prompt."""
        chat = {name: options.pop(name) for name in Chat.__dataclass_fields__ if name in options}
        chat.setdefault("template_variables", {"start": list(start)})  # Letter by letter, so that it is not sealed.
        made = self.prompts.raw(prompt) if isinstance(prompt, str) else self.prompts.chat(prompt, Chat(**chat))
        return generation_for(self.prompts, made, options, {})

    def say(self, text, **options):
        """The reply of a model that wants to write this text, or these ids, and otherwise to end."""
        wishes = iter(self.tokenizer.encode(text) if isinstance(text, str) else text)
        generation = self.start(**{"max_tokens": 1000} | options)
        while not generation.is_over:
            logits = np.zeros(self.prompts.vocab, np.float32)
            logits[list(self.tokenizer.end_ids)] = 1
            if (wish := next(wishes, None)) is not None:
                logits[wish] = 2
            generation.take_rows([logits])
        return generation.completion()

    def babble(self, seed, favours=(), **options):
        """The reply of a model with random logits, which likes best the rows that have no token."""
        random, generation = np.random.default_rng(seed), self.start(**{"max_tokens": 1000} | options)
        favoured = [id for text in favours for id in self.tokenizer.encode(text)]
        while not generation.is_over:
            logits = random.normal(size=self.prompts.vocab).astype(np.float32)
            logits[[*favoured, *self.tokenizer.end_ids]] += 2
            logits[self.tokenizer.vocab_size :] = 100
            generation.take_rows([logits])
        return generation.completion()
