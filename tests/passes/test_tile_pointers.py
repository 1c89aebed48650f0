from ir_text import assert_becomes, assert_unchanged

from treadle.passes.tile_pointers import resolve_tile_pointers


def test_a_tile_that_a_branch_chooses_is_copied_to_memory_of_its_own():
    before = """
        program p(c: bool):
          %a: pointer, %a_grad: pointer = shared[4 x 4, float32 at 0]
          %b: pointer, %b_grad: pointer = shared[4 x 4, float32 at 0]
          %chosen: pointer = select c, %a, %b
          %grad: pointer = grad_of %chosen
          %x: float32 = load[0] %chosen, %grad, 0
          yield %x
    """
    after = """
        program p(c: bool):
          %a: pointer, %a_grad: pointer = shared[4 x 4, float32 at 0]
          %b: pointer, %b_grad: pointer = shared[4 x 4, float32 at 0]
          %chosen: pointer, %grad: pointer = shared[4 x 4, float32 at 0]
          if c
            then:
              foreach[4]
                body(%round: int64, %i: int64):
                  %offset: int64 = mul %i, 4
                  %element: float32 = load[0] %a, %a_grad, %offset
                  store[0] %chosen, %grad, %offset, %element
            else:
              foreach[4]
                body(%round: int64, %i: int64):
                  %offset: int64 = mul %i, 4
                  %element: float32 = load[0] %b, %b_grad, %offset
                  store[0] %chosen, %grad, %offset, %element
          %x: float32 = load[0] %chosen, %grad, 0
          yield %x
    """
    assert_becomes(resolve_tile_pointers, before, after)


def test_a_tile_that_a_loop_only_passes_on_is_not_copied():
    before = """
        program p(n: int64):
          %a: pointer, %a_grad: pointer = shared[4 x 4, float32 at 0]
          %trips: int64, %last: pointer = loop n, %a
            body(%i: int64, %tile: pointer):
              %grad: pointer = grad_of %tile
              accumulate[0] %tile, %grad, 0, 1.0
              yield True, %tile
    """
    after = """
        program p(n: int64):
          %a: pointer, %a_grad: pointer = shared[4 x 4, float32 at 0]
          %trips: int64 = loop n
            body(%i: int64):
              accumulate[0] %a, %a_grad, 0, 1.0
              yield True
    """
    assert_becomes(resolve_tile_pointers, before, after)


def test_an_array_that_a_branch_chooses_is_not_copied():
    text = """
        program p(a: pointer, b: pointer, c: bool):
          %chosen: pointer = if c
            then:
              yield a
            else:
              yield b
          store[0] %chosen, null, 0, 1.0
    """
    assert_unchanged(resolve_tile_pointers, text)
