"""From a prompt and a user's options to a generation."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from infer.defaults import Defaults
from infer.engine.generation import Generation
from infer.engine.logits_processor import LogitsEdits, LogitsProcessor, ReplyInfo
from infer.engine.options import Options, layered, published_defaults, resolve
from infer.engine.published_settings import checked_settings
from infer.errors import UsageError, unknown
from infer.model.prompts import Prompt, Prompts
from infer.text import Tokenizer
from infer.text.infill_reader import InfillReader
from infer.text.reply import Constraint, Reader, SingleCallConstraint
from infer.text.reply_parser import ReplyFormat

if TYPE_CHECKING:
    from infer.text.masks import GrammarCompiler


@dataclass(frozen=True)
class ModelDefaults:
    """What applies to every reply of a model: its publisher's and its owner's settings, and the logits processors."""

    options: Mapping[str, object] = field(default_factory=dict)
    generation: Mapping[str, Any] = field(default_factory=dict)
    processors: Sequence[LogitsProcessor] = ()
    owners: Defaults = field(default_factory=Defaults)
    """Those of the model's name and of the command line. Their options are among `options`."""

    @classmethod
    def of(
        cls, generation: Mapping[str, Any], processors: Iterable[LogitsProcessor], owners: Defaults
    ) -> ModelDefaults:
        ordered = sorted(processors, key=lambda processor: (processor.order, processor.name))
        options = layered(owners.options, published_defaults(generation))
        return cls(options, checked_settings(generation, ordered), ordered, owners)


def generation_for(
    prompts: Prompts, prompt: Prompt, given: Mapping[str, object], defaults: ModelDefaults | None = None
) -> Generation:
    """The job for a prompt. Whatever is wrong with the `given` options is raised here."""
    defaults = defaults or ModelDefaults()
    options = resolve(given, defaults.options)
    tokenizer = prompts.tokenizer
    if not prompt.ids:
        raise UsageError("the prompt is empty, and the model has no token to start from. Give some text.")
    prompts.refuse_unknown_ids("logit_bias", options.logit_bias)
    form = _form(tokenizer, prompt, options)
    # JSON ends by itself, and a stop string inside it could only break it.
    stops = options.stop if options.json_schema is None else ()
    if prompt.infill:
        reader: Reader = InfillReader(tokenizer, prompt.ids, stops, form, prompt.infill)
    else:
        reader = Reader(tokenizer, prompt.ids, stops, form)
    ends = frozenset[int]() if options.ignore_eos else _end_ids(tokenizer, prompt, form)
    constraint: Constraint | None = None
    if form.is_constrained:
        constraint = _constraint(prompts, form, options)
    elif form.tools.schemas:
        constraint = _strict_calls(prompts, form, options, reader) if form.tools.strict else None
        if form.tools.is_single and ends:
            constraint = SingleCallConstraint(reader, ends, prompts.vocab, constraint)
    has_grammar = form.is_constrained or bool(form.tools.strict)
    reply = ReplyInfo(None, defaults.generation, prompt.ids, tokenizer.end_ids, prompts.vocab, has_grammar)
    edits = _logits_edits(defaults.processors, options.processor_options or {}, reply)
    options = options.model_copy(update={"logit_bias": edits.total_bias(options.logit_bias)})
    prompts.refuse_unknown_ids("the bias of a logits processor", options.logit_bias)
    generation = Generation(prompt.ids, options, prompts.context, reader, ends, constraint, prompt.media, edits)
    if prompt.history is not None:
        generation.branch_points = {min(prompt.history, len(prompt.ids) - 1)}
    return generation


def _end_ids(tokenizer: Tokenizer, prompt: Prompt, form: ReplyFormat) -> frozenset[int]:
    """A constraint knows only the usual end tokens, so any other could cut its match short."""
    return tokenizer.infill_format().end_ids if prompt.infill and not form.is_constrained else tokenizer.end_ids


def _logits_edits(processors: Sequence[LogitsProcessor], options: Mapping[str, Any], reply: ReplyInfo) -> LogitsEdits:
    names = [processor.name for processor in processors]
    for name in options.keys() - names:
        raise unknown("logits processor", name, names)
    edits = LogitsEdits()
    for processor in processors:
        edits.start(processor, replace(reply, options=options.get(processor.name)))
    return edits


def _form(tokenizer: Tokenizer, prompt: Prompt, options: Options) -> ReplyFormat:
    is_constrained = options.json_schema is not None or options.regex is not None
    tools = prompt.tools
    if tools is None:
        return ReplyFormat(is_constrained=is_constrained)
    dialect = tokenizer.dialect(has_tools=tools.definitions is not None)
    if tools.schemas and not (tools.is_forced or is_constrained):
        tokenizer.warn_of_unknown_calls()
    is_constrained = is_constrained or tools.is_forced
    return ReplyFormat.after(prompt.end, dialect, tools, is_constrained=is_constrained, prefill=prompt.prefill)


def _constraint(prompts: Prompts, form: ReplyFormat, options: Options) -> Constraint:
    """Whatever could keep the constraint from holding is refused."""
    schema = None if form.tools.is_forced else options.json_schema  # A forced call leaves no answer to fit it.
    asked = {"json_schema": schema is not None, "regex": options.regex is not None, "tool_choice": form.tools.is_forced}
    name, *others = (name for name, is_asked in asked.items() if is_asked)
    if others:
        raise UsageError(f"{name} and {others[0]} cannot both decide the reply. Leave out one of them.")
    if options.ignore_eos:
        raise UsageError(f"ignore_eos would go on past the end of what {name} allows. Leave out one of them.")
    if options.stop and options.regex is not None:
        raise UsageError(f"stop could cut the answer short of what {name} asks for. Leave out one of them.")
    masks = _masks(prompts, name)
    if form.tools.schemas and not form.tools.is_forced:
        if not form.channels and (options.regex is not None or not form.calling.opening):
            raise UsageError(
                f"a tool call could not be told from an answer that fits {name}. "
                'Leave out one of them, or set tool_choice to "none".'
            )
        name += " or a tool's schema"
    elif form.tools.is_forced:
        name = "the schema of a tool in tool_choice"
    return masks.matcher(form, schema, options.regex, prompts.vocab, name)


def _strict_calls(prompts: Prompts, form: ReplyFormat, options: Options, reader: Reader) -> Constraint:
    if form.channels and options.ignore_eos:
        raise UsageError("ignore_eos would go on past the end of what a strict tool allows. Leave out one of them.")
    if not form.calling.opening:
        raise UsageError(
            "strict cannot be enforced amid free text, since no marker opens this model's tool calls. "
            "Set it to false, or force a call with tool_choice."
        )
    return _masks(prompts, "strict").strict_calls(form, reader.parser, prompts.vocab)


def _masks(prompts: Prompts, name: str) -> GrammarCompiler:
    if not prompts.tokenizer.end_ids:
        raise UsageError(f"{name} needs an end token, and this model has none. Use another model.")
    return prompts.tokenizer.masks()
