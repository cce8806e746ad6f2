"""The C++ test programs."""

import pytest

from harness import DEVICE, execute, mpirun


def passes(result, tests):
    """How many ranks ran that many. Some launchers mix the ranks' output within a line."""
    return result.out.count(f"{tests} tests.")


@pytest.mark.parametrize("program", ["unit_tests", "kernel_tests", "compile_tests", "loader_tests"])
def test_units(program):
    execute([program], env={"RC_PARAMS": "seed=1"}).expect(0, "PASSED")


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_collectives_contract(ranks):
    gpu = DEVICE == "cuda"
    result = execute(mpirun(ranks, ["contract_nccl" if gpu else "contract_mpi", ranks], gpu)).expect(0)
    assert passes(result, 12) == ranks


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_collectives_contract_with_messages_alone(ranks):
    result = execute(mpirun(ranks, ["contract_mpi", ranks]), env={"TEST_WITHOUT_SHARED_MEMORY": 1}).expect(0)
    assert passes(result, 12) == ranks


def test_the_contract_fails_at_another_rank_count():
    assert execute(mpirun(1, ["contract_mpi", 2])).code == 1


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_nccl_against_its_double(ranks):
    faults = [] if ranks == 2 else ["--gtest_filter=-NcclFaults.*"]
    result = execute(mpirun(ranks, ["contract_nccl_double", *faults, ranks])).expect(0)
    assert passes(result, 12 if faults else 18) == ranks
