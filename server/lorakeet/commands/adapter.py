"""`lorakeet adapter check`: the server's verdict on an adapter, before anything is deployed."""

import argparse

from lorakeet.commands import Commands


def add_parser(commands: Commands) -> None:
    summary = "check that an adapter can be served on a model, without loading that model's weights"
    group = commands.add_parser("adapter", help="check an adapter").add_subparsers(
        metavar="COMMAND", required=True
    )
    parser = group.add_parser("check", help=summary, description=summary)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("source", metavar="SOURCE", help="the adapter: a folder, a hub name, or a URI: hf, oci, s3, gs or az")
    add("--model", required=True, metavar="MODEL", help="the base model, named in the same ways")
    add(
        "--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16", help="as it will be served"
    )


def run(args: argparse.Namespace) -> None:
    import asyncio

    asyncio.run(_check(args))


async def _check(args: argparse.Namespace) -> None:
    import torch

    from lorakeet.adapters.summary import check
    from lorakeet.api.text.config_cache import TextConfigCache
    from lorakeet.common.errors import AdapterError
    from lorakeet.common.sources import model_name
    from lorakeet.engine.messages import AdapterRef
    from lorakeet.models.spec import read_spec
    from lorakeet.storage.model import open_model
    from lorakeet.storage.paths import StoragePaths
    from lorakeet.storage.store import fetch_once

    model = (await open_model(args.model, StoragePaths(), config_only=True)).folder
    spec = read_spec(model)
    async with fetch_once(args.source, StoragePaths()) as (revision, folder):
        try:
            facts = check(folder, spec, getattr(torch, args.dtype), model_name(args.model))
            if any(model.glob("tokenizer*")):
                await TextConfigCache(model, 1).of(AdapterRef("", str(folder)))
        except AdapterError as error:
            raise AdapterError(f"{args.source} cannot be served: {error}") from None
    print(f"{args.source} can be served on {args.model}")
    for label, fact in (facts | {"revision": revision}).items():
        for line in fact.splitlines():
            print(f"  {label:10}{line}")
