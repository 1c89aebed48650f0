import pytest
from ir_text import names, read

from treadle.passes.uniformity import Runner, Uniformity, may_spin, memory_of


def test_what_depends_on_the_lane_or_on_an_atomic_varies():
    program, _ = read("""
        program p(a: pointer):
          block: int32 = tid[0]
          common: float32 = load[0] a, null, 0
          lane: int64 = lane
          own: float32 = load[0] a, null, lane
          sum: float32 = add common, own
          agreed: int64 = same lane
          ticket: int32 = fetch_add[0] a, null, 0, block
    """)
    assert names(Uniformity(program.block, ()).varying) == {"lane", "own", "sum", "ticket"}


def test_a_carried_value_varies_if_a_later_iteration_makes_it():
    program, values = read("""
        program p(n: int64):
          lane: int64 = lane
          trips: int64, last_a: int64, last_b: int64, last_count: int64 = loop n, 0, 0, 0
            body(i: int64, a: int64, b: int64, count: int64):
              barrier
              more: int64 = add count, 1
              yield True, b, lane, more
    """)
    analysis = Uniformity(program.block, ())
    assert names(analysis.varying) == {"lane", "a", "b", "last_a", "last_b"}
    assert analysis.runners[values.trips.inst] is Runner.TOGETHER


@pytest.mark.parametrize(
    "condition, statement, expected",
    [
        ("uniform", "store[0] a, null, 0, 1.0", Runner.BLOCK),
        ("uniform", "accumulate[0] a, null, 0, 1.0", Runner.THREADS),
        ("uniform", "store[0] %tile, %grad, %lane, 1.0", Runner.TOGETHER),
        ("%varying", "store[0] %tile, %grad, %lane, 1.0", Runner.THREADS),
        ("%varying", "barrier", Runner.TOGETHER),
    ],
)
def test_who_runs_a_branch(condition, statement, expected):
    program, _ = read(f"""
        program p(a: pointer, uniform: bool):
          %tile: pointer, %grad: pointer = shared[4 x 4, float32 at 0]
          %lane: int64 = lane
          %varying: bool = lt %lane, 2
          if {condition}
            then:
              {statement}
    """)
    assert Uniformity(program.block, ()).runners[program.block.body[-1]] is expected


@pytest.mark.parametrize("atomic, expected", [("exchange", True), ("fetch_add", False)])
def test_only_a_loop_with_an_exchange_may_spin(atomic, expected):
    program, values = read(f"""
        program p(lock: pointer):
          tile: pointer, %grad: pointer = shared[1 x 4, int32 at 0]
          trips: int64 = loop 99
            body(%i: int64):
              %mine: int32 = load[0] tile, null, 0
              %old: int32 = {atomic}[0] lock, null, 0, %mine
              yield True
    """)
    assert may_spin(program.block) is expected
    assert memory_of(values.trips.inst) == {values.tile: False, None: True}
