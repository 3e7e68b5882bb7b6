"""`infer serve`. Nothing of the extra is imported until it runs."""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from infer.cli.choice import ModelChoice, model_flags
from infer.cli.deployment import DeployableCommand
from infer.cli.flags import Callback
from infer.cli.help import Flag
from infer.deployment import Deployment
from infer.errors import InferError, UsageError, format_bytes
from infer_server.config import Config

_EXTRA = ("fastapi", "uvicorn", "prometheus_client")
_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


def _size(value: object) -> int:
    from pydantic import TypeAdapter, ValidationError

    from infer.settings import Bytes, explain

    try:
        return TypeAdapter[int](Bytes).validate_python(value)
    except ValidationError as error:
        raise ValueError(explain(error.errors()[0])) from None


def _access(*names: str, about: str, **details: Any) -> Callable[[Callback], Callback]:
    return click.option(*names, cls=Flag, section="Access", help=about, **details)


def _limit(flag: str, about: str, metavar: str = "N") -> Callable[[Callback], Callback]:
    default, is_size = getattr(Config, flag[2:].replace("-", "_")), metavar == "SIZE"
    about = f"{about} Default: {format_bytes(default) if is_size else f'{default:,.0f}'}."
    kind = _size if is_size else click.IntRange(0)
    return click.option(flag, cls=Flag, section="Limits", type=kind, metavar=metavar, default=default, help=about)


@click.command(cls=DeployableCommand)
@model_flags
@click.option("--host", metavar="HOST", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", default=8000, help="Default: 8000. 0 is any.")
@click.option("--name", metavar="NAME", help="What clients call the model. Default: its hub id, or its file's name.")
@_access("--api-key", metavar="KEY", about="Clients must send it. Default: $INFER_API_KEY.")
@_access("--allow-host", "hosts", metavar="NAME", multiple=True, about="A name of this server. May be repeated.")
@_access("--admin", is_flag=True, about="Let clients load and unload models. Needs a key and --model-dir.")
@_access("--model-dir", "model_dirs", type=_FOLDER, multiple=True, about="Where they may load from. May be repeated.")
@_limit("--max-queue", "Most replies that wait for a model, besides those that run.")
@_limit("--max-body", "Most bytes in a request.", "SIZE")
@_limit("--max-images", "Most images in a request.")
@_limit("--max-image-bytes", "Most bytes in an image.", "SIZE")
@_limit("--max-image-memory", "Most memory for decoding an image.", "SIZE")
@_limit("--max-pixels", "Most pixels in a request's images together.")
@_limit("--max-logprobs", "Most log-probabilities in the answer to a request.")
@_limit("--drain-timeout", "How long requests may go on after an unload or SIGTERM.", "SECONDS")
def serve(
    *,
    choice: ModelChoice,
    deployment: Deployment | None,
    host: str,
    port: int,
    name: str | None,
    api_key: str | None,
    admin: bool,
    **rest: Any,
) -> None:
    """Serve a model over HTTP, with OpenAI's and Anthropic's APIs."""
    if lacking := [module for module in _EXTRA if not find_spec(module)]:
        raise InferError(f"the server needs {lacking[0]}. Install it with: pip install 'infer-framework[server]'")
    if api_key is None:  # Click would take an empty variable for none.
        api_key = os.environ.get("INFER_API_KEY")
    config = Config(api_key, hosts=(*rest.pop("hosts"), host), **rest)
    if admin and not (config.api_key and config.model_dirs):
        raise UsageError("--admin needs --api-key, and --model-dir for a folder that models may be loaded from.")
    if config.model_dirs and not admin:
        raise UsageError("--model-dir is for the admin routes. Add --admin, or leave it out.")
    source = None if admin and choice.model is None and choice.arch is None else choice.source()

    from infer_server.local import LocalModels, ready
    from infer_server.service import Loading, name_of
    from infer_server.serving import bind, run

    first = None if source is None else Loading(name or name_of(source))
    with bind(host, port) as listener:  # A port in use is reported at once.
        if deployment:
            with deployment.for_server(choice, config) as pools:
                run(pools, config, listener, first)
        else:
            with LocalModels(choice, config) as models:
                if first:  # On this thread, so that Ctrl-C stops it.
                    models.add(first.name, ready(choice))
                run(models, config, listener)
