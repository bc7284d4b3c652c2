"""`lorakeet profile`: saves a trace of a running server's next steps."""

import argparse
from pathlib import Path

from lorakeet.commands import Commands
from lorakeet.commands.flags import between, positive, read_text, server_url
from lorakeet.common.errors import LorakeetError


def add_parser(commands: Commands) -> None:
    summary = "save a torch profiler trace of a running server's next steps"
    parser = commands.add_parser("profile", help=summary, description=summary)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("url", nargs="?", type=server_url, default="http://127.0.0.1:8000", metavar="URL", help="the server")
    add("--admin-token-file", type=Path, required=True, metavar="FILE", help="holds the server's admin token")
    add("--steps", type=positive, default=10, metavar="N", help="how many")
    add("--output", type=Path, default=Path("trace.json"), metavar="FILE", help="where the trace goes")
    add("--timeout", type=between(float, 0.001), default=300, metavar="SECONDS", help="how long to wait")


def run(args: argparse.Namespace) -> None:
    import asyncio

    token = read_text(args.admin_token_file, "--admin-token-file").strip()
    print(f"Waiting for {args.steps} steps. The server takes them only while it has requests.", flush=True)
    trace = asyncio.run(_capture(args.url, token, args.steps, args.timeout))
    try:
        args.output.write_bytes(trace)
    except OSError as error:
        raise LorakeetError(f"cannot write {args.output}: {error.strerror}") from None
    print(f"Wrote {args.output}. Open it in Perfetto or chrome://tracing.")


async def _capture(url: str, token: str, steps: int, seconds: float) -> bytes:
    import aiohttp

    headers, timeout = {"Authorization": f"Bearer {token}"}, aiohttp.ClientTimeout(total=seconds)
    try:
        async with aiohttp.request(
            "POST", f"{url}/admin/profile?steps={steps}", headers=headers, timeout=timeout
        ) as response:
            if response.status == 404:
                raise LorakeetError(
                    f"{url} has no admin routes. Name a server started with --admin-token-file"
                )
            if response.status != 200:
                raise LorakeetError(f"{url} answered {response.status}: {(await response.text())[:500]}")
            return await response.read()
    except TimeoutError:
        raise LorakeetError(
            f"{url} sent no trace in {seconds:g} s. It needs requests for {steps} steps. Send it requests, "
            "or raise --timeout"
        ) from None
    except aiohttp.ClientError as error:
        raise LorakeetError(f"cannot reach {url}: {error}") from None
