"""Compiles the kernels for GPUs that are not here, and checks them against each GPU's shared memory.

    python -m tests.support.compiling [--exhaustive] [ARCHITECTURE...]

`--exhaustive` takes every variant of every kernel to machine code, for every GPU. Without it, a variant goes
only as far as it can show something that no earlier one has:

    front end       every variant, for one GPU
    shared memory   every tiling of a kernel, for each group of GPUs that compile alike
    machine code    every kernel, for one GPU; and for each group, one kernel of each kind of instructions

It prints each GPU's kernels with their shared memory, as JSON.
"""

import argparse
import enum
import json
import os
import re
import sys

from triton._C.libtriton import ir, nvidia, passes
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.compiler import make_backend

from tests.support.launches import list_variants

# The most that a block can have, from the table of compute capabilities in NVIDIA's CUDA programming guide.
SHARED_KIB = {90: 227, 86: 99, 80: 163, 89: 99, 75: 64, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512
QUICK = {"DISABLE_LLVM_OPT": "1", "DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}
_TILE_SIZE = re.compile("BLOCK_(?!GROUPS)|TILE|STAGES|SLICES")
_RUNS_ON_FROM_REGISTERS = re.compile(
    r"warp_group_dot %[^\n]*: tensor<[^\n]*dot_op(?:(?!pendings|scf.yield)[\s\S])*pendings = [1-9]"
)
"""A Hopper dot whose left operand is in registers, and whose next wait lets it run on."""


class Depth(enum.IntEnum):
    FRONT_END = 1
    SHARED_MEMORY = 2
    MACHINE_CODE = 3


def _constants(source):
    names = source.fn.arg_names
    return {(names[path[0]], *path[1:]): value for path, value in source.constants.items()}


def _multiplies(source):
    """Only a kernel with a `dot` keeps tiles in shared memory. The launch configs are those kernels'."""
    return bool(re.match("attention_(decode|prefill)|delta_s|grouped|matmul|lora_(?!rescale)", source.name))


def _reasons(variant):
    """For each depth, what a variant shows there. It goes to the greatest depth where that is new."""
    source, target, options = variant
    constants = _constants(source)
    # Ampere and Ada have the same matmul instructions and the same passes, but for FP8.
    has_fp8 = any("fp8e" in str(kind) for kind in source.signature.values())
    group = 86 if target.arch in (80, 89) and not has_fp8 else target.arch
    tiles = {key: value for key, value in constants.items() if _TILE_SIZE.search(key[0])}
    formats = [value for value in constants.values() if value in ("fp8", "int4", "mxfp4", "nf4")]
    tiling = (
        (group, tiles, formats, has_fp8, options["num_warps"], options["num_stages"])
        if _multiplies(source)
        else ()
    )
    switches = {key: value for key, value in constants.items() if key not in tiles and key != ("PDL",)}
    # Decode attention has a dot, atomics, and our inline PTX. Each quantized format has PTX of its own.
    instructions = (target.arch if source.name == "attention_decode" else None, formats, has_fp8)
    return {
        Depth.FRONT_END: repr((source.name, switches)),
        Depth.SHARED_MEMORY: repr((source.name, tiling)),
        Depth.MACHINE_CODE: repr((source.name, instructions)),
    }


def _allocate(module, architecture, options):
    """The first passes of Triton's `make_llir`, which lay out shared memory and tensor memory."""
    manager = ir.pass_manager(module.context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.ttgpuir.add_allocate_warp_groups(manager)
    passes.convert.add_scf_to_cf(manager)
    passes.gluon.add_inliner(manager)
    ptx_version = get_ptx_version_from_options(options, architecture)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, architecture, ptx_version)
    nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
    manager.run(module, "allocate")


def compile_to(variant, depth):
    """Returns the bytes of shared memory and the columns of tensor memory: zeros, before they are known."""
    source, target, options = variant
    backend, context, stages = make_backend(target), ir.context(), {}
    options = backend.parse_options(options)
    backend.add_stages(stages, options, source.language)
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(options)
    module = source.make_ir(target, options, functions, backend.get_module_map(), context)
    if depth == Depth.FRONT_END:
        return 0, 0
    metadata = dict(options.__dict__)
    for name, stage in stages.items():
        if name == "llir" and not source.fn.is_gluon():
            assert not _RUNS_ON_FROM_REGISTERS.search(str(module)), "A dot needs `finished_dot`"
        if name == "llir" and depth == Depth.SHARED_MEMORY:
            _allocate(module, target.arch, options)
            return module.get_int_attr("ttg.shared"), module.get_int_attr("ttg.tensor_memory_size")
        module = stage(module, metadata)
    return metadata["shared"], metadata["tmem_size"]


def check(architectures, exhaustive):
    """Returns the most shared memory that each kernel takes on each GPU, and what does not fit."""
    seen, memory, needs, faults = set(), {}, {}, []
    for architecture in architectures:
        needs[architecture] = kernels = {}
        for variant in list_variants(architecture):
            name, reasons = variant.source.name, _reasons(variant)
            new = [depth for depth in Depth if exhaustive or (depth, reasons[depth]) not in seen]
            seen |= set(reasons.items())
            where = f"{name} for sm{architecture}, with {_constants(variant.source)}"
            try:
                sizes = compile_to(variant, max(new)) if new else None
            except Exception as error:
                error.add_note(f"While compiling {where}")
                raise
            if new and max(new) >= Depth.SHARED_MEMORY:
                memory[reasons[Depth.SHARED_MEMORY]] = sizes
            shared, columns = memory[reasons[Depth.SHARED_MEMORY]]
            kernels[name] = max(kernels.get(name, 0), shared)
            if shared > SHARED_KIB[architecture] << 10 or columns > TENSOR_MEMORY_COLUMNS:
                faults.append(f"{where}: {shared} bytes of shared memory, {columns} columns of tensor memory")
    return needs, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("architectures", nargs="*", type=int, default=list(SHARED_KIB))
    parser.add_argument("--exhaustive", action="store_true")
    args = parser.parse_args()
    if not args.exhaustive:
        os.environ.update(QUICK)
    needs, faults = check(args.architectures, args.exhaustive)
    print(json.dumps(needs))
    sys.exit("\n".join(["These do not fit:", *faults]) if faults else 0)


if __name__ == "__main__":
    main()
