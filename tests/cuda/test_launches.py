"""What is different about launches on a GPU: atomics, wide accesses and late errors."""

import numpy as np
import pytest

import treadle as wp
import treadle.taichi as ti
from treadle.backends.cuda.interface import extent_words


@wp.kernel
def chain(x: wp.array[wp.float64], places: wp.array[int], y: wp.array[wp.float64]):
    i = wp.tid()
    y[i] = wp.sin(y[places[i]]) + x[i]


@pytest.mark.parametrize("dtype", [wp.int8, wp.uint16, wp.int32, wp.int64, wp.float16, wp.float32, wp.float64])
def test_atomics_of_each_size(gpu, dtype):
    @wp.kernel
    def combine(x: wp.array[dtype], out: wp.array[dtype]):
        i = wp.tid()
        wp.atomic_add(out, 0, dtype(1))
        wp.atomic_add(out, 1 + i % 2, dtype(1))
        wp.atomic_max(out, 3, x[i])
        wp.atomic_min(out, 4, x[i])

    out = wp.array([0, 0, 0, 0, 99], dtype, device=gpu)
    wp.launch(combine, 101, [wp.array(np.arange(101) * 7 % 101 + 2, dtype, device=gpu), out])
    assert out.list() == [101, 51, 50, 102, 2]


def test_a_warp_adds_once_only_if_it_is_whole_and_agrees(gpu):
    @wp.kernel
    def row_sums(x: wp.array2d[wp.vec2d], out: wp.array[wp.vec2d]):
        i, j = wp.tid()
        if i != 2 or j % 3 == 0:
            out[i] += x[i, j]

    x, out = np.arange(800.0).reshape(4, 100, 2), wp.zeros(4, wp.vec2d, gpu)
    wp.launch(row_sums, (4, 100), [wp.array(x, wp.vec2d, device=gpu), out])
    np.testing.assert_array_equal(out.numpy(), [x[i, :: 3 if i == 2 else 1].sum(0) for i in range(4)])
    assert "summed over the warp" in wp.explain(row_sums, arch="sm_90")


@wp.kernel
def locked(lock: wp.array[int], total: wp.array[int], last: int):
    while wp.atomic_cas(lock, 0, 0, 1) == 1:
        pass
    total[wp.where(wp.tid() == last, 5, 0)] = total[0] + 1
    wp.atomic_exch(lock, 0, 0)


def test_a_lock_works_and_a_failure_within_it_does_not_hang(gpu):
    wp.launch(locked, 70, [wp.zeros(1, int, gpu), total := wp.zeros(1, int, gpu), -1])
    assert total.list() == [70]
    wp.launch(locked, 70, [wp.zeros(1, int, gpu), total, 40])
    with pytest.raises(IndexError, match="thread 40"):
        wp.synchronize()


def test_a_warp_adds_inside_a_lock_on_which_its_other_threads_spin(gpu):
    @wp.kernel
    def add_in_turn(lock: wp.array[int], turns: wp.array[int], total: wp.array[float]):
        while wp.atomic_cas(lock, 0, 0, 1) == 1:
            pass
        total[0] += float(turns[0])
        turns[0] = turns[0] + 1
        wp.atomic_exch(lock, 0, 0)

    wp.launch(add_in_turn, 70, [wp.zeros(1, int, gpu), wp.zeros(1, int, gpu), total := wp.zeros(1, float, gpu)])
    assert total.list() == [sum(range(70))]
    assert "summed over the warp" in wp.explain(add_in_turn, arch="sm_90")


def test_a_thread_sees_its_own_term_of_a_sum_over_the_warp(gpu):
    @wp.kernel
    def add_and_look(total: wp.array[int], seen: wp.array[int], other: wp.array[int]):
        i = wp.tid()
        if i < 31:
            total[0] += 1 << i
            seen[i] = total[other[i]] >> i & 1

    for size in (31, 128):
        wp.launch(add_and_look, size, [wp.zeros(1, int, gpu), seen := wp.zeros(31, int, gpu), wp.zeros(31, int, gpu)])
        assert seen.list() == [1] * 31


@pytest.mark.parametrize("start", [0, 1, 2])
@pytest.mark.parametrize("dtype", [wp.vec2, wp.vec3, wp.vec4, wp.mat33])
def test_atomics_add_several_floats_at_any_alignment(gpu, dtype, start):
    @wp.kernel
    def scatter(x: wp.array[dtype], places: wp.array[int], out: wp.array[dtype]):
        out[places[wp.tid()]] += x[wp.tid()]

    x, places = np.arange(40.0 * dtype._length_).reshape(40, *dtype._shape_), np.arange(40) % 5
    memory = wp.zeros(50, float, gpu)
    out = wp.array(ptr=memory.ptr + 4 * start, dtype=dtype, shape=5, device=gpu)
    wp.launch(scatter, 40, [wp.array(x, dtype, device=gpu), wp.array(places, int, device=gpu), out])
    sums = x.reshape(8, -1).sum(0)
    np.testing.assert_array_equal(memory.numpy(), np.pad(sums, (start, 50 - start - sums.size)))


def test_a_thread_sees_what_it_has_written_to_a_raw_address(gpu):
    @wp.kernel
    def alias(address: wp.uint64, x: wp.array[float], y: wp.array[float]):
        wp.array(ptr=address, shape=(4,), dtype=float)[wp.tid()] = 2.0
        y[wp.tid()] = x[wp.tid()]

    x, y = wp.ones(4, device=gpu), wp.zeros(4, device=gpu)
    wp.launch(alias, 4, [x.ptr, x, y])
    assert y.list() == [2] * 4


@wp.kernel
def shifted(x: wp.array2d[float], shift: int, y: wp.array2d[float]):
    i, j = wp.tid()
    y[i, j] = x[i, j + shift * i] * x[i, j]


def test_an_error_is_raised_before_any_result_is_read_and_only_once(gpu):
    x, y = (wp.ones((2, 3), device=gpu, requires_grad=True) for _ in range(2))
    with wp.Tape() as tape:
        wp.launch(shifted, (2, 3), [x, 1, y])
    with pytest.raises(
        IndexError, match=r"index 3 .* size is 3 \(kernel `shifted`, thread \(1, 2\)\)\n.*test_launches"
    ):
        y.numpy()
    assert y.numpy()[0, 0] == 1
    with pytest.raises(RuntimeError, match="`shifted` did not finish"):
        tape.backward(grads={y: x})


def test_verify_cuda_raises_at_the_launch(gpu, monkeypatch):
    monkeypatch.setattr(wp.config, "verify_cuda", True)
    with pytest.raises(IndexError):
        wp.launch(shifted, (2, 3), [wp.ones((2, 3), device=gpu), 1, wp.ones((2, 3), device=gpu)])


def test_serial_runs_threads_in_order(gpu, monkeypatch):
    monkeypatch.setattr(wp.config, "serial", True)
    x, y = wp.ones(70, wp.float64, gpu), wp.zeros(70, wp.float64, gpu)
    wp.launch(chain, 70, [x, wp.array(np.arange(70) - 1, int, device=gpu), y])
    assert y.numpy()[-1] == pytest.approx(1.934563, abs=1e-6)


def test_a_kernel_without_arrays_runs_on_the_current_device(gpu, driver, capfd):
    @wp.kernel
    def show(big: wp.types.vector(40, float), letter: int):
        wp.printf("%c %d%% %.1f\n", letter, 5, big[1])
        print(big)

    driver.launches.clear()
    for device in ("cpu", gpu, "cpu"):
        with wp.ScopedDevice(device):
            wp.launch(show, 1, [wp.types.vector(40, float)(*range(40)), 65])
            wp.synchronize()
        assert capfd.readouterr().out == f"A 5% 1.0\n{' '.join(map(str, range(40)))} \n"
    assert len(driver.launches) == 1


def test_arguments_beyond_the_limit_are_refused(gpu):
    @wp.struct
    class Large:
        numbers: wp.types.vector(4100, wp.float64)

    @wp.kernel
    def last(large: Large, out: wp.array[wp.float64]):
        out[0] = large.numbers[4099]

    with pytest.raises(RuntimeError, match="a GPU takes at most 32,764"):
        wp.launch(last, 1, [Large(), wp.zeros(1, wp.float64, gpu)])


def test_the_driver_gets_real_ptx_for_its_gpu(driver, monkeypatch):
    """Other tests skip the making of PTX, which the emulation does not run."""

    @wp.kernel
    def mark(out: wp.array[int]):
        out[0] = 90

    monkeypatch.setattr(driver, "makes_ptx", True)
    wp.launch(mark, 1, [out := wp.zeros(1, int, "cuda:0")])
    assert out.list() == [90] == [out.device.get_cuda_compile_arch()]
    assert any(b".target sm_90" in image and b".entry treadle_mark(" in image for image in driver.sources)


@pytest.mark.parametrize("dtype", [wp.float32, wp.int64, wp.vec2d, wp.vec3, wp.mat33, wp.types.vector(40, float)])
def test_a_part_of_a_warp_adds_once_for_each_element(gpu, dtype):
    @wp.kernel
    def uneven(x: wp.array[dtype], trips: wp.array[int], out: wp.array[dtype]):
        i = wp.tid()
        out[0] += x[i]
        for k in range(trips[i]):
            if (i + k) % 3:
                out[1 + k] += x[i]

    rng = np.random.default_rng(0)
    trips = rng.integers(5, size=100)
    x = rng.integers(9, size=(100, *getattr(dtype, "_shape_", ())))
    out = wp.zeros(5, dtype, gpu)
    wp.launch(uneven, 100, [wp.array(x, dtype, device=gpu), wp.array(trips, int, device=gpu), out])
    later = [x[(trips > k) & ((np.arange(100) + k) % 3 > 0)].sum(0) for k in range(4)]
    np.testing.assert_array_equal(out.numpy(), [x.sum(0), *later])


def test_a_warp_takes_its_tickets_with_one_atomic(gpu):
    @wp.kernel
    def compact(count: wp.array[int], out: wp.array2d[int]):
        row, i = wp.tid()
        if i % 3:
            out[row, wp.atomic_add(count, row, 2) // 2] = i

    count, out = wp.zeros(3, int, gpu), wp.zeros((3, 33), int, gpu)
    wp.launch(compact, (3, 50), [count, out])
    assert count.list() == [66] * 3
    assert np.sort(out.numpy()).tolist() == [[i for i in range(50) if i % 3]] * 3
    assert "once for the warp" in wp.explain(compact, arch="sm_90")


@pytest.mark.parametrize("start", [0, 1, 2, 4])
@pytest.mark.parametrize("row", [8, 9, 10, 12])
def test_wide_accesses_suit_the_alignment_of_each_launch(gpu, start, row):
    @wp.kernel
    def mix(x: wp.array2d[wp.vec4], pairs: wp.array2d[float], y: wp.array2d[wp.vec4]):
        i, j = wp.tid()
        y[i, j] = x[i, j] * pairs[i, 0] + wp.vec4(pairs[i, 1])

    def vectors(memory):
        grad = wp.array(ptr=memory.grad.ptr + 4 * start, dtype=wp.vec4, shape=(3, 2), strides=(4 * row, 16), device=gpu)
        return wp.array(
            ptr=memory.ptr + 4 * start, dtype=wp.vec4, shape=(3, 2), strides=grad.strides, device=gpu, grad=grad
        )

    values = np.arange(48.0)
    x, y, flat = (wp.array(values, float, device=gpu, requires_grad=True) for _ in range(3))
    with wp.Tape() as tape:
        wp.launch(mix, (3, 2), [vectors(x), flat[start : start + 6].reshape((3, 2)), out := vectors(y)])
    tape.backward(grads={out: wp.ones_like(out)})
    places = start + row * np.arange(3)[:, None] + np.arange(8)
    scale, shift = values[start : start + 6].reshape(3, 2).T[..., None]
    np.testing.assert_array_equal(y.numpy()[places], places * scale + shift)
    np.testing.assert_array_equal(x.grad.numpy()[places], scale.repeat(8, 1))
    assert flat.grad.list()[start : start + 6] == [each for total in places.sum(1) for each in (total, 8)]


def test_threads_find_their_place_in_a_grid_of_any_shape(gpu):
    @wp.kernel
    def number(out: wp.array4d[wp.vec4i]):
        i, j, k, m = wp.tid()
        out[i, j, k, m] = wp.vec4i(i, j, k, m)

    for shape in [(3, 1, 7, 5), (2, 33, 1, 1), (1, 2, 64, 3)]:
        out = wp.zeros(shape, wp.vec4i, gpu)
        wp.launch(number, shape, [out[::-1]])
        np.testing.assert_array_equal(out.numpy()[::-1], np.moveaxis(np.indices(shape), 0, -1))


def test_a_multiplier_divides_every_narrow_number():
    rng = np.random.default_rng(0)
    for extent in [1, 2, 3, 7, 641, 2**16 + 1, 2**30, 2**31 - 1, *rng.integers(1, 2**31, 200).tolist()]:
        _, multiplier, shift = extent_words(extent)
        last_multiple = (2**31 - 1) // extent * extent
        for n in (0, extent - 1, extent, last_multiple - 1, last_multiple, 2**31 - 1):
            assert multiplier < 2**32 and 2 * n * multiplier >> 32 + shift == n // extent


def test_taichi_in_debug_mode_raises_from_the_call(gpu, request):
    request.addfinalizer(ti.reset)
    ti.init(arch=ti.cuda, debug=True)

    @ti.kernel
    def check(limit: int):
        for cell in range(5):
            assert cell < limit, f"cell {cell} is too deep"

    with pytest.raises(AssertionError, match="cell 4 is too deep"):
        check(4)
    ti.reset()
    assert not wp.config.verify_cuda
