from ir_text import read

from treadle.passes.flow import count_uses, describes_blocks, executed, links, reachable, storage_of

REGIONS = """
    program p(x: float32, n: int64):
      trips: int64, last: float32 = loop n, x
        body(i: int64, carried: float32):
          squared: float32 = mul carried, carried
          yield True, squared
      result: float32 = custom[gradient] last
        body:
          rounded: float32 = rint last
          yield rounded
        gradient(seed: float32):
          halved: float32 = mul seed, 0.5
          yield halved
      yield result
"""


def linked_names(value):
    return {(source.name, target.name) for source, target in links(value.inst)}


def test_a_loop_hands_on_its_carried_values_but_not_its_limit():
    _, values = read(REGIONS)
    assert linked_names(values.last) == {("x", "carried"), ("squared", "carried"), ("x", "last"), ("squared", "last")}


def test_a_custom_gradient_is_neither_linked_nor_executed():
    program, values = read(REGIONS)
    assert linked_names(values.result) == {("rounded", "result")}
    assert [inst.op.name for inst in executed(program.block)] == ["loop", "mul", "custom", "rint"]


def test_uses_include_yields_and_nested_operands():
    program, values = read(REGIONS)
    uses = count_uses(program.block)
    assert [uses[value] for value in (values.carried, values.squared, values.last, values.trips)] == [2, 1, 2, 0]


def test_only_an_access_to_a_tile_has_storage():
    program, values = read("""
        program p(a: pointer):
          tile: pointer, grad: pointer = shared[1 x 4, float32 at 0]
          x: float32 = load[0] a, null, 0
          store[0] tile, grad, 0, x
    """)
    assert list(map(storage_of, program.block.body)) == [None, None, values.tile]
    assert describes_blocks(program.block)
    assert not describes_blocks(read(REGIONS)[0].block)


def test_reachability_follows_edges_one_way_and_ends_on_a_cycle():
    assert reachable("a", {"a": "b", "b": "ac", "d": "a"}) == set("abc")
