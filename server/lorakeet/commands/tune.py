"""`lorakeet tune`: times launch configs on this GPU, and saves them for the server."""

import argparse
from pathlib import Path

from lorakeet.commands import Commands
from lorakeet.commands.flags import positive
from lorakeet.common.errors import LorakeetError


def add_parser(commands: Commands) -> None:
    summary = "time the kernels' launch configs on this GPU, and save the best for the server"
    parser = commands.add_parser("tune", help=summary, description=summary)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="whose shape to tune for. Its weights are not needed")
    add(
        "--tensor-parallel-size", "-tp", type=positive, default=1, metavar="N", help="tune for one of N ranks"
    )
    add("--quantization", "-q", choices=["fp8"], help="as the server will be given it")
    add("--kv-cache-dtype", choices=["auto", "fp8"], default="auto", help="likewise")
    add("--only", nargs="+", default=[], metavar="PREFIX", help="only the configs whose names start so")
    add("--shapes-dir", type=Path, metavar="DIR", help="where the table goes. The server reads the variable")


def run(args: argparse.Namespace) -> None:
    import asyncio

    import torch

    from lorakeet.kernels.triton.gpu import Gpu
    from lorakeet.kernels.triton.launch_config import current_name, read_table, tuned_file, write_table
    from lorakeet.models.layout import Layout
    from lorakeet.models.spec import read_spec
    from lorakeet.storage.model import open_model
    from lorakeet.storage.paths import StoragePaths

    if not torch.cuda.is_available():
        raise LorakeetError(f"tuning needs a CUDA device, and torch {torch.__version__} sees none")
    from lorakeet.engine.tuning.search import Search
    from lorakeet.engine.tuning.step_bench import StepBench

    folder = asyncio.run(open_model(args.model, StoragePaths())).folder
    layout = Layout(
        read_spec(folder, args.quantization), 0, args.tensor_parallel_size, args.kv_cache_dtype == "fp8"
    )
    device, name = torch.device("cuda"), torch.cuda.get_device_name()
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    table = read_table(path := tuned_file(name, args.shapes_dir))
    gpu = Gpu.of(device, dtype)
    gpu.configs |= table
    print(f"Tuning on the {name}, which nothing else should be using. Times are of a few layers.", flush=True)
    with torch.no_grad():
        search = Search(StepBench(layout, dtype, device), gpu, tuple(map(current_name, args.only)))
        if not search.workloads:
            raise LorakeetError("--only names no config that this model uses. Try matmul, decode or prefill")
        for done, result in enumerate(search.run(), 1):
            table[result.name] = result.config
            try:
                write_table(path, table)
            except OSError as error:
                raise LorakeetError(f"cannot write {path}: {error.strerror}. See --shapes-dir") from None
            progress = f"{done:2}/{len(search.workloads)}"
            print(
                f"{progress}  {result.name:24}{result.before_ms:8.3f} -> {result.after_ms:.3f} ms", flush=True
            )
    print(f"Saved {path}")
