"""The engine's benchmarks. Each section prints a Markdown table.

python -m benchmarks.engine chat table        # on a GPU
python -m benchmarks.engine cpu
"""

import argparse
import importlib
import json
import os
import tempfile
import time
from pathlib import Path

SECTIONS = [
    *("chat", "table", "sampling", "schema", "fairness", "adapters", "loading", "http", "zipf", "churn"),
    *("families", "moe", "current", "snapshots", "quantized", "attention", "delta", "lora", "cpu"),
]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--output", type=Path, help="also write the tables here, as JSON")
    parser.add_argument("--plot", type=Path, help="where `adapters` draws step time against adapters, as SVG")
    parser.add_argument(
        "--tokenizer",
        default="ibm-granite/granite-4.0-350m",
        help="for `schema`: a folder, or a model on the hub",
    )
    parser.add_argument("--shapes", nargs="+", help="for `current`: only these, such as qwen3.5-9b")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # Start-up is measured with nothing compiled, unless a cache is named.
        os.environ.setdefault("TRITON_CACHE_DIR", f"{folder}/triton")
        start = time.perf_counter()
        from benchmarks.engine.session import Session

        session = Session(Path(folder), time.perf_counter() - start, args.plot, args.tokenizer, args.shapes)
        for section in args.sections:
            importlib.import_module(f"benchmarks.engine.{section}").run(session)
            if args.output:
                args.output.write_text(json.dumps(session.tables, indent=1))
        session.stop()


if __name__ == "__main__":
    main()
