"""Runs each framework's tool loop against a server. Needs the packages in requirements.txt.

python examples/frameworks/run.py http://localhost:8000 ibm-granite/granite-4.0-350m [NAME ...]
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

EXAMPLES = {file.stem.removeprefix("with_"): file for file in sorted(Path(__file__).parent.glob("with_*.py"))}
# So that the frameworks talk to this server alone.
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model", help="the base model's name, or an adapter's")
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"some of {', '.join(EXAMPLES)} (default: all)"
    )
    parser.add_argument("--api-key", default="unused")
    args = parser.parse_args()
    if unknown := set(args.names) - EXAMPLES.keys():
        parser.error(f"there is no example for {min(unknown)}")
    url = args.url.rstrip("/").removesuffix("/v1")
    server = {
        "MODEL": args.model,
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_BASE": f"{url}/v1",
        "OPENAI_API_KEY": args.api_key,
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": args.api_key,
    }
    failed = []
    for name in args.names or EXAMPLES:
        print(f"{name}: ", end="", flush=True)
        if subprocess.run(
            [sys.executable, EXAMPLES[name]], env=os.environ | NO_TELEMETRY | server
        ).returncode:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
