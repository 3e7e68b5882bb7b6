"""Reasoning between `[THINK]` and `[/THINK]`, as Magistral and Ministral 3 write it."""

from infer.text.dialects import ReasoningDialect

MAGISTRAL = ReasoningDialect(
    name="magistral",
    recognises=lambda template: "[/THINK]" in template,
    rank=-15,
    opening="[THINK]",
    closing="[/THINK]",
)
