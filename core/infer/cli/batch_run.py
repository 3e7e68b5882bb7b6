"""Runs the requests of a batch that have no result yet."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from infer.cli.choice import ModelChoice
from infer.cli.journal import Journal
from infer.cli.model_files import ModelFiles
from infer.cli.openai_answers import Bodies, choices_of
from infer.cli.openai_lines import EMBEDDINGS, as_own_line, failure, is_openai_line, success
from infer.cli.output import line_numbers, note, progress, show_json
from infer.cli.provenance import Provenance, Request
from infer.cli.records import Line, Record
from infer.cli.reply import is_incomplete
from infer.deployment import Deployment, TextGenerator
from infer.engine.generation import Completion
from infer.engine.options import Options
from infer.errors import InferError, UsageError, unknown
from infer.model.loading import load_tokenizer
from infer.model.model import Model
from infer.text.reply import Chat

log = logging.getLogger("infer")

_WAIT_S = 0.2
_SET_BY_CHOICES = ("max_tokens", "seed")
"""The options that `choices_of` works out, for which it must know the defaults of the model's name."""


class BatchRun:
    """One run of `infer batch`. Results go to the journal as they come, or without one to stdout, in order."""

    def __init__(
        self,
        lines: Sequence[Line],
        choice: ModelChoice,
        flags: Mapping[str, object],
        deployment: Deployment | None,
        journal: Journal | None,
    ) -> None:
        """`flags` are the generation options of the command line."""
        self._choice = choice
        self._flags = flags
        self._deployment = deployment
        self._journal = journal
        files = ModelFiles.find(choice, runs_here=deployment is None)
        self._provenance = Provenance(files, flags)
        self._requests = {line.number: self._provenance.request(line) for line in lines}
        self._images = [path for request in self._requests.values() for path in request.image_files]
        if journal:
            files.refuse_overwriting([journal.path, journal.unused_path], self._images)
        self._made_with = self._provenance.made_with
        tokenizer = functools.cache(lambda: load_tokenizer(choice.source(), files.settings.lora))
        self._bodies = Bodies(Path(choice.name()).name.removesuffix(".gguf"), tokenizer)
        self._failures = 0
        self._cut_lines: list[int] = []

    def run(self) -> None:
        if self._journal:
            self._resume(self._journal)
            self._report_resumed(self._journal)
        if self._unanswered():
            self._answer_the_rest()
        if self._cut_lines:
            log.warning(
                "a token limit cut the reply short of its schema or regex at %s. Raise max_tokens, or the context.",
                line_numbers(sorted(self._cut_lines)),
            )
        if self._failures:
            raise InferError(
                f"{self._failures} of {len(self._requests)} requests failed. Mend those lines, and run it again."
            )

    def _resume(self, journal: Journal, context: int | None = None) -> None:
        digests = {
            number: [request.digest, self._provenance.version_1_digest(request.line)]
            for number, request in self._requests.items()
        }
        journal.resume(digests, self._made_with, context)

    def _report_resumed(self, journal: Journal) -> None:
        if journal.results:
            note(f"{len(journal.results)} of {len(self._requests)} requests are answered in {journal.path} already.")
        if journal.set_aside:
            note(f"{journal.set_aside} of the results answer no present request, and move to {journal.unused_path}.")
        if journal.adopted:
            log.warning(
                "an earlier release stored some of them, and noted only the names of the model, the preset and any "
                "images. If those files have changed since, or it ran with --quantize, start again in another file."
            )
        for result in journal.results.values():
            self._note_if_cut(result)

    def _unanswered(self) -> list[Request]:
        done = self._journal.results if self._journal else {}
        return [request for number, request in self._requests.items() if number not in done]

    def _answer_the_rest(self) -> None:
        with ExitStack() as after_model, self._loaded() as (model, at_once):
            self._provenance.check_unchanged(has_images=bool(self._images))
            if self._journal and self._journal.unused_path.exists() and isinstance(model, Model):
                self._resume(self._journal, model.context)
            unanswered = self._unanswered()
            workers = ThreadPoolExecutor(at_once)
            after_model.callback(workers.shutdown, cancel_futures=True)  # They end only when the model is closed.
            with progress("requests", len(self._requests), len(self._requests) - len(unanswered)) as advance:
                answers = [workers.submit(self._result, model, request) for request in unanswered]
                for result in _results(answers, in_order=self._journal is None):
                    self._report(result)
                    advance(1)
        if self._journal:
            self._journal.tidy()

    def _result(self, model: TextGenerator, request: Request) -> Record:
        """Runs on a worker, which stores a finished result itself so that no interruption can lose it."""
        if request.image_files:  # They may have changed since the run began.
            request = self._provenance.request(request.line)
        result = request.line.result(lambda fields: self._answer(model, request, fields))
        result |= {"request": request.digest, "made_with": self._made_with}
        if result.get("error") is not None:
            return result | failure(result["error"]) if _is_for_openai(request.line) else result
        if self._journal:
            self._journal.add(result)
        return result

    def _answer(self, model: TextGenerator, request: Request, fields: Record) -> Record:
        given = as_own_line(fields)
        url = given.pop("url", None)
        if url == EMBEDDINGS:
            return success(self._bodies.embeddings(model, given))
        of_name = {name: value for name, value in self._choice.defaults.options.items() if name in _SET_BY_CHOICES}
        given = {**of_name, **self._flags, **given}
        each_choice = list(choices_of(url, given)) if url else [given]
        replies = [_reply(model, each) for each in each_choice]
        answer = success(self._bodies.completion(url, given, replies)) if url else dataclasses.asdict(replies[0])
        max_tokens = each_choice[0].get("max_tokens", request.max_tokens)
        context = max(self._provenance.short_context(reply, max_tokens) or 0 for reply in replies)
        return answer | {"short_context": context} if context else answer

    def _report(self, result: Record) -> None:
        if self._journal is None:
            show_json(result)
        error = result.get("error")
        if error is not None:
            self._failures += 1
            note(f"line {result['line']}: {error['message'] if isinstance(error, dict) else error}")
            if self._journal:
                self._journal.add(result)
        self._note_if_cut(result)

    def _note_if_cut(self, result: Record) -> None:
        constraint = self._requests[result["line"]].constraint
        if any(is_incomplete(text, constraint) for text in _cut_texts(result)):
            self._cut_lines.append(result["line"])

    @contextmanager
    def _loaded(self) -> Iterator[tuple[TextGenerator, int]]:
        """Yield the model, and how many requests it runs at once."""
        if self._deployment:
            with self._deployment.for_batch(self._choice) as replicas:
                yield replicas
        else:
            with self._choice.load()[0] as model:
                yield model, model.settings.sequences


def _results(answers: Sequence[Future[Record]], *, in_order: bool) -> Iterator[Record]:
    ended: SimpleQueue[Future[Record]] = SimpleQueue()
    for answer in answers:
        answer.add_done_callback(ended.put)
    for answer in answers:
        result = None
        while result is None:
            with suppress(Empty, TimeoutError):  # On Windows, Ctrl-C takes effect only between waits.
                result = (answer if in_order else ended.get(timeout=_WAIT_S)).result(_WAIT_S)
        yield result


def _is_for_openai(line: Line) -> bool:
    try:
        return is_openai_line(line.fields())
    except UsageError:
        return False


def _cut_texts(result: Record) -> Iterator[str]:
    """The replies in a result, of our own form or of OpenAI's, that a token limit has ended."""
    choices = result["response"]["body"].get("choices", ()) if result.get("response") else [result]
    for choice in choices:
        if choice.get("finish_reason") == "length":
            yield str(choice["message"]["content"] if "message" in choice else choice.get("text"))


def _reply(model: TextGenerator, fields: Record) -> Completion:
    request = dict(fields)
    prompt = request.pop("prompt", None)
    messages = request.pop("messages", None)
    if (prompt is None) == (messages is None):
        raise UsageError('it needs either "prompt" or "messages".')
    unknown_names = request.keys() - {*Options.model_fields, *Chat.__dataclass_fields__}
    if unknown_names:
        raise unknown("option", min(unknown_names), Options.model_fields)
    return model.chat(messages, **request) if prompt is None else model.generate(prompt, **request)
