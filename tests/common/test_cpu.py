import os
import subprocess
import sys

import pytest

from lorakeet.common.cpu import budget, default_cores


@pytest.mark.parametrize(
    ("cores", "ranks", "threads"),
    [(0.1, 1, 1), (1.9, 1, 1), (2, 1, 2), (3, 1, 2), (2, 4, 1), (8, 4, 2), (16, 4, 3), (192, 1, 32)],
)
def test_threads_follow_the_limit(cores, ranks, threads):
    derived = budget(cores, ranks)
    assert (derived.threads, derived.warnings) == (threads, [])


def test_derived_threads_never_exceed_the_limit():
    for ranks in range(1, 17):
        assert budget(default_cores(ranks, ranks), ranks).threads == 2
        for tenths in range(10 * ranks, 1000):
            assert budget(tenths / 10, ranks).threads * ranks <= tenths / 10


def test_the_operators_values_give_way_to_a_resized_limit():
    assert budget(2, 1, environment=budget(16, 1).environment) == budget(2, 1)


@pytest.mark.parametrize("inherited", [{}, budget(2, 1).environment])
def test_a_users_value_is_kept_with_a_warning(inherited):
    environment = inherited | {"OMP_NUM_THREADS": "8"}
    kept = budget(2, 1, environment=environment)
    laid_over = environment | kept.environment
    assert (kept.threads, laid_over["OMP_NUM_THREADS"], laid_over["MKL_NUM_THREADS"]) == (8, "8", "8")
    assert [warning.split()[0] for warning in kept.warnings] == ["OMP_NUM_THREADS=8"]
    assert budget(2, 1, environment=laid_over) == kept


def test_the_flag_outranks_the_variables():
    chosen = budget(4, 2, threads=3, environment={"MKL_NUM_THREADS": "64"})
    assert chosen.environment["MKL_NUM_THREADS"] == "3"
    assert [warning[:32] for warning in chosen.warnings] == ["--threads=3 asks for 6 threads, "]


@pytest.mark.parametrize(("text", "threads"), [("", 2), ("0", 2), ("auto", 2), ("1,4", 1), (" 1 ", 1)])
def test_odd_values_are_read_as_openmp_reads_them(text, threads):
    assert budget(2, 1, environment={"OMP_NUM_THREADS": text}).threads == threads


def test_torch_takes_its_size_from_the_environment():
    environment = os.environ | budget(1, 1).environment
    code = "import torch; print(torch.get_num_threads())"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "1\n"
