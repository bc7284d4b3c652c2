"""`lorakeet bench`: drives any OpenAI-compatible server, and reports what its callers would see."""

import argparse
from pathlib import Path

from lorakeet.commands import Commands
from lorakeet.commands.flags import api_key, between, positive, server_url


def add_parser(commands: Commands) -> None:
    summary = "measure the throughput and latency of an OpenAI-compatible server"
    parser = commands.add_parser("bench", help=summary, description=summary)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("url", nargs="?", type=server_url, default="http://127.0.0.1:8000", metavar="URL", help="the server")
    add("--api-key", type=api_key, metavar="KEY", help="if the server wants one")
    add("--endpoint", choices=["completions", "chat"], default="completions", help="the route to call")
    add("--output", type=Path, metavar="FILE", help="also write the figures there, as JSON")

    add = parser.add_argument_group("what is asked").add_argument
    add("--model", metavar="NAME", help="the base model (default: the first that the server lists)")
    add(
        "--adapters",
        nargs="*",
        metavar="NAME",
        help="most popular first (default: all that the server lists)",
    )
    add(
        "--base-share",
        type=between(float, 0, 1),
        default=0.0,
        metavar="SHARE",
        help="of requests, for the base model; all if there is no adapter",
    )
    add("--popularity", choices=["uniform", "zipf"], default="uniform", help="uniform deals adapters in turn")
    add(
        "--zipf-exponent",
        type=between(float, 0, 10),
        default=1.0,
        metavar="S",
        help="the k-th adapter has weight 1/k^S",
    )
    add("--prompts", choices=["ids", "text"], help="token ids, or short words (default: ids; for chat, text)")
    add(
        "--traffic",
        choices=["fixed", "chat"],
        default="fixed",
        help="chat: uneven lengths, in place of the next two flags",
    )
    add("--prompt-tokens", type=positive, default=512, metavar="N", help="ids or words in a prompt")
    add("--output-tokens", type=positive, default=128, metavar="N", help="in an answer")
    add("--vocab-size", type=positive, default=30000, metavar="N", help="random ids are below this")
    add(
        "--ignore-eos",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="so that every answer has its full length (default: on)",
    )
    add("--temperature", type=between(float, 0), default=0.0, metavar="T", help="0 is greedy")
    add("--top-p", type=between(float, 0, 1), metavar="P", help="(default: the server's)")
    add("--top-k", type=between(int, 0), metavar="K", help="(default: the server's)")
    add("--repetition-penalty", type=between(float, 0.001), metavar="R", help="(default: the server's)")
    add("--seed", type=int, help="repeats a run's prompts, which a prefix cache may then hold")

    add = parser.add_argument_group("how much").add_argument
    add("--requests", type=positive, default=200, metavar="N", help="how many are measured")
    add(
        "--concurrency", type=positive, metavar="N", help="the most in flight (default: 16; with --rate, any)"
    )
    add("--rate", type=between(float, 0.001), metavar="R", help="requests a second, at random times")
    add(
        "--warmup", type=between(int, 0), default=1, metavar="N", help="requests sent first, and not measured"
    )
    add("--timeout", type=between(float, 0.001), default=600, metavar="SECONDS", help="for each request")


def run(args: argparse.Namespace) -> int:
    import uvloop

    from lorakeet.commands.bench.drive import bench

    return uvloop.run(bench(args))
