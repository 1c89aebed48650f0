import pytest
from ir_text import names, read

from treadle.passes.accesses import find_accesses
from treadle.passes.footprints import Footprints, IndexSlice

THREADS, SIZE = 10, 100
ONE_STORE = """
    program p(a: pointer, step: int64, n: int32, links: pointer):
      %i: int32 = tid[0]
      %linked: int32 = load[0] links, null, 0
      %twice: int32 = mul %i, 2
      %index: int32 = {}
      %offset: int64 = index 0, %index, int32(100), step
      store[0] a, null, %offset, 1.0
"""


def analyse(text, **known):
    program, values = read(text)
    accesses = [access for access in find_accesses(program, {values.a: [values.step]}) if access.root is values.a]
    known = {getattr(values, name): number for name, number in known.items()}
    return Footprints(IndexSlice(program, accesses), [THREADS], known), accesses


@pytest.mark.parametrize(
    "index, known, expected",
    [
        ("add %twice, 3", {}, (3, 21)),
        ("sub n, %i", {"n": 50}, (41, 50)),
        ("rem %twice, 7", {}, (0, 6)),
        ("add %i, -20", {}, (80, 89)),
        ("add %linked, %i", {"links": (5, 6)}, (5, 15)),
    ],
)
def test_the_box_of_an_index(index, known, expected):
    footprints, accesses = analyse(ONE_STORE.format(index), **known)
    assert footprints.box(accesses, [SIZE]) == [expected]


@pytest.mark.parametrize("index", ["sub n, %i", "add %linked, %i", "xor %twice, %i", "add %i, -1"])
def test_an_index_that_is_unknown_or_may_wrap_covers_the_array(index):
    footprints, accesses = analyse(ONE_STORE.format(index))
    assert footprints.box(accesses, [SIZE]) == [(0, SIZE - 1)]


def test_the_slice_names_only_what_an_index_depends_on():
    with_argument, with_load = (analyse(ONE_STORE.format(index))[0].slice for index in ("add %i, n", "neg %linked"))
    assert (names(with_argument.params), names(with_argument.index_arrays)) == ({"n"}, set())
    assert (names(with_load.params), names(with_load.index_arrays)) == (set(), {"links"})


@pytest.mark.parametrize("distance, expected", [(1, True), (0, False), (SIZE, False)])
def test_indices_with_one_symbol_are_disjoint_unless_they_are_equal_or_wrap(distance, expected):
    footprints, (load, store) = analyse(f"""
        program p(a: pointer, step: int64, size: int32, t: int32):
          %source: int64 = index 0, t, size, step
          %x: float32 = load[0] a, null, %source
          %later: int32 = add t, {distance}
          %target: int64 = index 0, %later, size, step
          store[0] a, null, %target, %x
    """)
    assert footprints.are_disjoint([load], [store], [SIZE]) is expected


@pytest.mark.parametrize("known, expected", [({"n": 2}, True), ({"n": 3}, False), ({}, True)])
def test_an_access_happens_unless_its_guard_is_known_to_fail(known, expected):
    text = """
        program p(a: pointer, step: int64, n: int32):
          %is_small: bool = lt n, 3
          if %is_small
            then:
              store[0] a, null, 0, 1.0
    """
    footprints, [store] = analyse(text, **known)
    assert footprints.happens(store) is expected
