"""Generates on two ranks until it is killed, and prints rank 1's pid once tokens flow.

python -m tests.support.tp_engine MODEL CONFIG_AS_JSON
"""

import json
import multiprocessing
import sys

from lorakeet.common import logs
from tests.support.engine import generate, request, running

if __name__ == "__main__":
    logs.configure()
    with running(sys.argv[1], tensor_parallel_size=2, **json.loads(sys.argv[2])) as engine:
        generate(engine, [request([5])])
        print(multiprocessing.active_children()[0].pid, flush=True)
        for _ in range(1000):
            generate(engine, [request([5], max_tokens=500)])
