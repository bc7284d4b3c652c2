"""`lorakeet run-batch`: answers a file of requests in OpenAI's batch format, with no server to run."""

import argparse
import logging
import secrets
from pathlib import Path

from lorakeet.commands import Commands, serve, vllm_flags
from lorakeet.common.errors import LorakeetError

logger = logging.getLogger(__name__)


def add_parser(commands: Commands) -> None:
    summary = "answer a JSONL file of requests, over any number of adapters"
    usage = "%(prog)s MODEL -i REQUESTS.jsonl -o RESULTS.jsonl [flags]"
    parser = commands.add_parser("run-batch", help=summary, description=summary, usage=usage)
    add = parser.add_argument
    add("--input-file", "-i", type=Path, required=True, metavar="FILE", help="one request a line")
    add(
        "--output-file",
        "-o",
        type=Path,
        required=True,
        metavar="FILE",
        help="one result a line, in their order",
    )
    serve.add_engine_flags(parser)
    vllm_flags.add_flags(parser)
    server_flags = argparse.ArgumentParser()
    serve.add_server_flags(server_flags)
    parser.set_defaults(run=run, **vars(server_flags.parse_args([])))


def run(args: argparse.Namespace) -> int:
    serve.check_engine_flags(args)

    from lorakeet.commands import startup
    from lorakeet.commands.run_batch.job import Job
    from lorakeet.commands.run_batch.lines import open_requests

    # Nothing listens. The key only overrules one in the environment that was meant for a server.
    args.api_key = [secrets.token_hex()]
    with open_requests(args.input_file) as requests:
        _check_output(args.output_file, args.input_file)
        job = Job(requests, args.output_file, args.api_key[0], args.max_num_seqs, args.max_body_size)
        startup.run(args, lambda app, _: job.run(app), can_drain=lambda: False)
    if not job.is_complete:
        logger.error("Interrupted. The first %s requests have results", f"{job.written:,}")
        return 130
    logger.info(
        "Wrote %s results to %s, of which %s are errors",
        f"{job.written:,}",
        args.output_file,
        f"{job.failed:,}",
    )
    return 0


def _check_output(output: Path, requests: Path) -> None:
    """Before the model loads. Earlier results are replaced only after it has."""
    try:
        if output.is_file() and output.samefile(requests):
            raise LorakeetError(f"--output-file would overwrite the requests in {requests}")
        output.open("ab").close()
    except OSError as error:
        raise LorakeetError(f"--output-file: cannot write {output}: {error.strerror}") from None
