"""What the owner of a model chooses for the requests that do not choose for themselves."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

DEFAULT_OPTIONS = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "processor_options"),
)
"""The generation options that can have a default. The others change what kind of answer a request gets."""


@dataclass(frozen=True)
class Defaults:
    """System text, generation options and thinking, from a model's name or from the command line."""

    system: str | None = None
    """The system message of a chat that does not start with one."""
    options: Mapping[str, Any] = field(default_factory=dict)
    think: bool | str | None = None
    """Whether the model reasons before it answers, or with what effort. None leaves that to its template."""
    template: str | None = None
    """A Jinja chat template, which counts only if the model's files have none."""

    def over(self, other: Defaults) -> Defaults:
        """These defaults, with those of `other` wherever these say nothing."""
        return Defaults(
            other.system if self.system is None else self.system,
            {**other.options, **self.options},
            other.think if self.think is None else self.think,
            self.template or other.template,
        )

    def with_thinking(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        """A chat's template variables. One that only turns thinking on keeps the default effort."""
        if self.think is None or "reasoning_effort" in variables or variables.get("enable_thinking") is False:
            return variables
        effort = {"reasoning_effort": self.think} if isinstance(self.think, str) else {}
        return {"enable_thinking": bool(self.think), **effort, **variables}
