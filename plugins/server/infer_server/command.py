"""`infer serve`. Nothing of the extra is imported until it runs."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path
from typing import Any

import click

from infer.cli.choice import model_flags
from infer.errors import InferError, UsageError
from infer.serving import DeployableCommand, Deployment, Flag, ModelChoice, format_bytes
from infer_server.config import Config
from infer_server.keep_alive import parse_keep_alive

_Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_EXTRA = ("fastapi", "uvicorn", "prometheus_client")
_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


def _parse_size(value: object) -> int:
    from pydantic import TypeAdapter, ValidationError

    from infer.serving import Bytes, explain

    try:
        return TypeAdapter[int](Bytes).validate_python(value)
    except ValidationError as error:
        raise ValueError(explain(error.errors()[0])) from None


def _access_flag(*names: str, about: str, **details: Any) -> _Decorator:
    return click.option(*names, cls=Flag, section="Access", help=about, **details)


def _limit_flag(flag: str, about: str, metavar: str = "N") -> _Decorator:
    """A flag for the field of `Config` that has the same name."""
    default = getattr(Config, flag.removeprefix("--").replace("-", "_"))
    is_size = metavar == "SIZE"
    about = f"{about} Default: {format_bytes(default) if is_size else f'{default:,.0f}'}."
    kind = _parse_size if is_size else click.IntRange(0)
    return click.option(flag, cls=Flag, section="Limits", type=kind, metavar=metavar, default=default, help=about)


@click.command(cls=DeployableCommand)
@partial(model_flags, several=True)
@click.option("--host", metavar="HOST", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", default=8000, help="Default: 8000. 0 is any.")
@click.option(
    "--name", "names", metavar="NAME", multiple=True, help="What clients call each model. Default: its id or file name."
)
@click.option(
    "--keep-alive",
    type=parse_keep_alive,
    metavar="TIME",
    default=Config.keep_alive,
    help="How long a model that loads on demand may be idle, such as 30s or 1h. -1 is for ever. Default: 5m.",
)
@click.option("--log-requests/--no-log-requests", default=True, help="Write a line for each request. Default: on.")
@_access_flag("--api-key", metavar="KEY", about="Clients must send it. Default: $INFER_API_KEY.")
@_access_flag("--allow-host", "hosts", metavar="NAME", multiple=True, about="A name of this server. May be repeated.")
@_access_flag(
    "--allow-origin",
    "origins",
    metavar="ORIGIN",
    multiple=True,
    about="Its pages may call the server. May be repeated.",
)
@_access_flag("--allow-pull", is_flag=True, about="Let clients download models into the library.")
@_access_flag("--allow-delete", is_flag=True, about="Let clients delete models from the library.")
@_access_flag("--admin", is_flag=True, about="Let clients load and unload models. Needs a key and --model-dir.")
@_access_flag(
    "--model-dir", "model_dirs", type=_FOLDER, multiple=True, about="Where they may load from. May be repeated."
)
@_limit_flag("--max-queue", "Most replies that wait for a model, besides those that run.")
@_limit_flag("--max-body", "Most bytes in a request.", "SIZE")
@_limit_flag("--max-images", "Most images in a request.")
@_limit_flag("--max-image-bytes", "Most bytes in an image.", "SIZE")
@_limit_flag("--max-image-memory", "Most memory for decoding an image.", "SIZE")
@_limit_flag("--max-pixels", "Most pixels in a request's images together.")
@_limit_flag("--max-logprobs", "Most log-probabilities in the answer to a request.")
@_limit_flag("--response-store", "Most memory for stored responses. 0 stores none.", "SIZE")
@_limit_flag("--drain-timeout", "How long requests may go on after an unload or SIGTERM.", "SECONDS")
def serve(
    *,
    choice: ModelChoice,
    more_models: tuple[str, ...],
    deployment: Deployment | None,
    host: str,
    port: int,
    names: tuple[str, ...],
    api_key: str | None,
    hosts: tuple[str, ...],
    admin: bool,
    model_dirs: tuple[Path, ...],
    **limits: Any,
) -> None:
    """Serve models over HTTP, with OpenAI's and Anthropic's APIs.

    One -m is loaded at once. With several, or with none for all of `infer list`, each loads when it is asked for.
    """
    missing = [module for module in _EXTRA if not find_spec(module)]
    if missing:
        raise InferError(f"the server needs {missing[0]}. Install it with: pip install 'infer-framework[server]'")
    if api_key is None:  # Click would take an empty variable for none.
        api_key = os.environ.get("INFER_API_KEY")
    config = Config(api_key, hosts=(*hosts, host), model_dirs=model_dirs, **limits)
    if admin and not (config.api_key and config.model_dirs):
        raise UsageError("--admin needs --api-key, and --model-dir for a folder that models may be loaded from.")
    if config.model_dirs and not admin:
        raise UsageError("--model-dir is for the admin routes. Add --admin, or leave it out.")
    if more_models and deployment:
        raise UsageError("a cluster starts with one model. Give one -m, with --lora for an adapter.")
    names_no_model = choice.model is None and choice.arch is None and (admin or not deployment)
    sources = _by_name([] if names_no_model else [choice.source(), *more_models], names)
    if (config.allow_pull or config.allow_delete) and (sources or deployment):
        raise UsageError("--allow-pull and --allow-delete are for a server of the library. Leave out -m and --ray.")
    has_draft_model = choice.settings.get("speculate", "auto") not in ("auto", "mtp", "off", "ngram")
    if not (sources or admin) and (has_draft_model or choice.settings.keys() & {"mmproj", "lora"}):
        raise UsageError("--mmproj, --lora and a draft model belong to one model. Name it with -m.")

    from infer_server.http_server import bind, run
    from infer_server.local import LocalModels, load_and_warm_up
    from infer_server.protocols import LoadRequest
    from infer_server.routing import RouteTable

    table = RouteTable(choice.plugins, config)
    with bind(host, port) as listener:  # A port in use is reported before the model loads.
        if deployment:
            with deployment.for_server(choice, config) as pools:
                run(pools, config, table, listener, next(map(LoadRequest, sources), None))
        elif len(sources) == 1:
            with LocalModels(choice, config) as models:
                models.add(next(iter(sources)), load_and_warm_up(choice))  # On this thread, so that Ctrl-C stops it.
                run(models, config, table, listener)
        else:
            from infer_server.on_demand import OnDemandModels

            with OnDemandModels(choice, config, sources) as models:
                run(models, config, table, listener)


def _by_name(sources: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """The first names go to the first sources, and the rest have their default names."""
    from infer_server.protocols import default_name

    if len(names) > len(sources):
        raise UsageError(f"--name is given {len(names)} times, and -m {len(sources)}. Give one name for each model.")
    named: dict[str, str] = {}
    for source, given in zip_longest(sources, names):
        name = given or default_name(source)
        if name in named:
            raise UsageError(f"{named[name]} and {source} would both be called {name}. Give each -m a --name.")
        named[name] = source
    return named
