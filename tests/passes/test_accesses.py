from ir_text import names, read

from treadle.passes.accesses import find_accesses, stored_roots


def test_indices_are_found_only_through_the_arrays_own_strides():
    program, values = read("""
        program p(a: pointer, pitch: int64, step: int64, size: int32, i: int32, j: int32):
          %row: int64 = index 0, i, size, pitch
          %element: int64 = index %row, j, size, step
          %0: float32 = load[0] a, null, %element
          %reinterpreted: int64 = index %row, j, size, 2
          store[0] a, null, %reinterpreted, %0
    """)
    load, store = find_accesses(program, {values.a: [values.pitch, values.step]})
    assert (load.root, load.indices) == (values.a, (values.i, values.j))
    assert (store.root, store.indices) == (values.a, None)


def test_a_pointer_has_every_root_that_it_may_be_a_copy_of_and_a_tile_has_none():
    program, _ = read("""
        program p(a: pointer, b: pointer, c: bool):
          %chosen: pointer = select c, a, b
          %stored: pointer = load[0] %chosen, null, 0
          %x: float32 = load[0] %stored, null, 0
          %own: pointer = buffer[four_bytes]
          accumulate[0] %own, null, 0, %x
          %tile: pointer, %grad: pointer = shared[1 x 4, float32 at 0]
          store[0] %tile, %grad, 0, %x
        four_bytes = buffer 4
    """)
    found = [(access.inst.op.name, access.root.name) for access in find_accesses(program, {})]
    assert found == [("load", "a"), ("load", "b"), ("load", "indirect"), ("accumulate", "local")]


def test_only_a_uniform_condition_is_a_guard():
    program, values = read("""
        program p(a: pointer, n: int32):
          %i: int32 = tid[0]
          varying: bool = lt %i, n
          uniform: bool = lt n, 3
          if uniform
            then:
              store[0] a, null, 0, 1.0
            else:
              %trips: int64 = loop 9
                body(%k: int64):
                  if varying
                    then:
                      store[0] a, null, 0, 2.0
                  yield True
    """)
    found = [(access.guards, access.in_loop) for access in find_accesses(program, {})]
    assert found == [(((values.uniform, True),), False), (((values.uniform, False),), True)]


def test_an_array_is_stored_if_its_pointer_is_the_value_of_a_store():
    program, _ = read("""
        program p(a: pointer, b: pointer):
          store[0] a, null, 0, b
    """)
    assert names(stored_roots(program)) == {"b"}
