"""Real MPI jobs on this machine. on_each_rank.py has what they check."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
pytestmark = pytest.mark.skipif(not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpiexec")


def run(ranks, *arguments, program=HERE / "on_each_rank.py"):
    paths = [str(HERE.parent), str(EXAMPLES), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "TREADLE_NUM_THREADS": "",
        "MPIEXEC_TIMEOUT": "240",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",  # Open MPI would refuse more ranks than cores.
    }
    command = [MPIEXEC, "-n", str(ranks), sys.executable, program, *arguments]
    return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)


@pytest.mark.parametrize("ranks", [2, 3])
def test_values_and_derivatives_are_those_of_one_process(ranks):
    checks = "collectives messages halos checkpoints other_types losses bad_arguments shared_machine wave_gradient"
    job = run(ranks, *checks.split())
    assert (job.returncode, job.stdout.count("passed")) == (0, ranks), job.stderr


@pytest.mark.parametrize(
    "fault, complaint",
    [
        ("index_out_of_bounds", r"out of bounds.*Rank 1 of 3 ends the job"),
        ("early_exit", r"no such input.*the end of its program"),
        ("other_shape", r"shape \(1, [45]\), but rank \d is at the sendrecv"),
        ("no_backward_pass", r"ends the job.*in a backward pass"),
    ],
)
def test_a_fault_on_one_rank_ends_the_job(fault, complaint):
    job = run(3, fault)
    assert job.returncode != 0 and re.search(complaint, job.stderr, re.DOTALL), job.stderr
    assert "timed out" not in (job.stdout + job.stderr).lower()


def test_the_example(tmp_path):
    job = run(2, "--iterations", "2", "--output", tmp_path / "wave.png", program=EXAMPLES / "wave_mpi.py")
    assert job.returncode == 0, job.stderr
    first, last = map(float, re.search(r"from (\S+) to (\S+)\. ", job.stdout).groups())
    assert last < first and (tmp_path / "wave.png").exists()
