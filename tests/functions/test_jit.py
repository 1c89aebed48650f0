"""`jit` gives what the plain function does, for as long as that stays the same."""

import array
import collections
import contextvars
import copy
import dataclasses
import functools
import pickle
import random
import threading
import types

import numpy as np
import pytest
from functions.programs import Doubles, add_to, close, counted, decay, doubles, square_in_place

import treadle as wp
import treadle.taichi as ti
from treadle.functions import executable
from treadle.runtime.kernels.plans import Planner

pytestmark = pytest.mark.filterwarnings("error")
GAIN = 2.0


@pytest.fixture(params=["copied", "in_place"])
def both_sizes(request, monkeypatch):
    if request.param == "in_place":
        monkeypatch.setattr(executable, "BYTES_FOR_A_MOVED_COMMAND", 0)


def test_new_arrays_need_no_new_trace_and_results_last(both_sizes):
    function, calls = counted(lambda x, y=None: {"sum": x + y, "parts": (x, y[::-1], 3)})
    arguments = [(doubles([k, 1.0]), doubles([2.0, k])) for k in range(4)]
    results = [function(x, y=y) for x, y in arguments]
    assert len(calls) == 1
    for k, ((x, y), result) in enumerate(zip(arguments, results)):
        assert result["sum"].list() == [k + 2.0, k + 1.0] and result["parts"][0] is x and result["parts"][2] == 3
        result["parts"][1].assign([7.0, 8.0])
        assert y.list() == [8.0, 7.0]


def test_arguments_that_overlap(both_sizes):
    def shift(source, target):
        wp.copy(target, 2.0 * source)
        source += target

    function = wp.jit(shift)
    for first, second in [(0, 2), (0, 1), (1, 0), (2, 2), (1, 2), (2, 0)]:
        plain, traced = doubles([1.0, 2.0, 3.0, 4.0]), doubles([1.0, 2.0, 3.0, 4.0])
        shift(plain[first : first + 2], plain[second : second + 2])
        function(traced[first : first + 2], traced[second : second + 2])
        assert traced.list() == plain.list()


def test_an_argument_that_is_also_closed_over(both_sizes):
    state = doubles([1.0])

    @wp.jit
    def step(x):
        x += doubles([1.0])
        return x * state

    assert [step(x).item() for x in (doubles([3.0]), state, state, doubles([3.0]))] == [4.0, 4.0, 9.0, 12.0]


def test_new_arrays_start_as_zeros(both_sizes):
    @wp.jit
    def total(x):
        found = wp.array(dtype=wp.float64, shape=1)
        wp.launch(add_to, 2, [x, found])
        return found

    assert [total(doubles([1.0, k])).item() for k in range(3)] == [1.0, 2.0, 3.0]


class Settings:
    factor = 1.0

    def __init__(self):
        self.rates = {"first": [0.5]}
        self.table = np.array([1.0])
        self.offset = wp.vec2d(0.0, 0.0)
        self.unused = 0

    @property
    def rate(self):
        return self.rates["first"][0] * self.factor * GAIN

    def __call__(self, x):
        return x * self.rate * doubles(self.table) + self.offset[1] + getattr(self, "bias", 0.0)


@pytest.mark.parametrize(
    "change",
    [
        lambda s, patch: s.rates["first"].__setitem__(0, 0.25),
        lambda s, patch: s.rates.update(first=(3.0,)),
        lambda s, patch: s.table.fill(4.0),
        lambda s, patch: s.offset.__setitem__(1, 5.0),
        lambda s, patch: setattr(s, "factor", 3.0),
        lambda s, patch: setattr(s, "bias", 3.0),
        lambda s, patch: patch.setattr(Settings, "factor", 6.0),
        lambda s, patch: patch.setitem(globals(), "GAIN", 7.0),
    ],
)
@pytest.mark.parametrize("route", ["closure", "argument", "partial", "module"])
def test_each_value_that_python_reads_is_followed(change, route, monkeypatch):
    settings = Settings()
    module = types.ModuleType("scene")
    module.settings = settings
    x = doubles([1.0])
    call = {
        "closure": wp.jit(lambda: settings(x)),
        "argument": functools.partial(wp.jit(lambda own: own(x)), settings),
        "partial": wp.jit(functools.partial(settings.__call__, x)),
        "module": wp.jit(lambda: module.settings(x)),
    }[route]
    before = call().item()
    change(settings, monkeypatch)
    assert call().item() == settings(x).item() != before


@pytest.mark.parametrize(
    "make, read, change",
    [
        (lambda: collections.UserDict(k=1.0), lambda s: s["k"], lambda s: s.update(k=2.0)),
        (lambda: array.array("d", [1.0]), lambda s: s[0], lambda s: s.__setitem__(0, 2.0)),
        (lambda: contextvars.ContextVar("k"), lambda s: s.get(1.0), lambda s: s.set(2.0)),
        (types.SimpleNamespace, lambda s: s.k if hasattr(s, "k") else 1.0, lambda s: setattr(s, "k", 2.0)),
        (lambda: np.ones(1 << 14), lambda s: float(s[-1]), lambda s: s.__setitem__(-1, 2.0)),
        (lambda: np.array([1.0], object), lambda s: s[0], lambda s: s.__setitem__(0, 2.0)),
    ],
)
def test_state_in_the_objects_of_libraries(make, read, change):
    state = make()
    function = wp.jit(lambda x: x * read(state))
    before = function(doubles([1.0])).item()
    change(state)
    assert (before, function(doubles([1.0])).item()) == (1.0, 2.0)


def test_the_methods_of_a_dataclass_are_followed(monkeypatch):
    @dataclasses.dataclass
    class Model:
        x: Doubles

        def gain(self):
            return GAIN

        @wp.jit
        def apply(self):
            return self.x * self.gain()

    assert Model(doubles([1.0])).apply().item() == 2.0
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert Model(doubles([1.0])).apply().item() == 3.0


def test_an_attribute_of_an_array_is_followed():
    weights = doubles([1.0])
    function = wp.jit(lambda: weights * weights.gain)
    assert [function().item() for weights.gain in (2.0, 3.0)] == [2.0, 3.0]


def test_a_recorded_launch_is_followed():
    x, y = doubles([1.0]), doubles([0.0])
    recorded = wp.launch(decay, 1, [x, 0.5, y], record_cmd=True)
    function = wp.jit(lambda: recorded.launch())
    for rate in (0.5, 0.25):
        recorded.set_param_by_name("rate", rate)
        function()
        assert y.item() == 1 - rate


@pytest.mark.cpu_only("only the CPU borrows NumPy arrays")
def test_a_numpy_argument_is_not_borrowed_from_an_earlier_call():
    @wp.jit
    def total(values):
        wp.launch(add_to, 1, [values, found := doubles([0.0])])
        return found

    total(first := np.ones(1))
    first[0] = 5.0
    assert total(np.ones(1)).item() == 1.0


@pytest.mark.cpu_only("only the CPU has views")
def test_a_view_from_outside_shows_what_the_function_has_written():
    state = doubles([2.0])
    view = state.numpy()

    @wp.jit
    def function():
        wp.launch(square_in_place, 1, [state])
        return doubles([view[0]])

    assert [function().item() for _ in range(2)] == [4.0, 16.0]


def test_taichi_ndarrays_and_random_numbers():
    def run(transform):
        ti.init(arch=ti.cpu if wp.get_device().is_cpu else ti.cuda)

        @ti.kernel
        def jitter(source: ti.types.ndarray(), target: ti.types.ndarray()):
            for i in source:
                target[i] = source[i] + ti.random()

        def step(x):
            jitter(x, y := ti.ndarray(float, 2))
            return y

        function = transform(step)
        x = ti.ndarray(float, 2)
        return [(x := function(x)).to_numpy().tolist() for _ in range(4)]

    assert run(wp.jit) == run(lambda f: f)
    ti.reset()


def test_jit_resumes_after_several_calls_that_set_up_state():
    scratch = {}
    function, calls = counted(lambda x: x + scratch.setdefault(len(x), wp.zeros_like(x)))
    with pytest.warns(RuntimeWarning, match="at every call"):
        for size in (1, 2, 3, *[3] * 20):
            function(doubles([1.0] * size))
    assert len(calls) < 8


def test_equal_values_and_unused_attributes_need_no_new_trace():
    settings = types.SimpleNamespace(rate=0.5, frame=0)
    function, calls = counted(lambda x: x * settings.rate)
    for settings.frame in range(3):
        settings.rate = float("0.5")
        function(doubles([1.0]))
    assert len(calls) == 1


def test_numbers_that_compare_equal_are_told_apart():
    function = wp.jit(lambda x, k: x / k)
    assert [function(doubles([1.0]), k).item() for k in (0.0, -0.0)] == [np.inf, -np.inf]


def test_counters_do_not_count_as_state():
    count, box = 0, [0]

    @wp.jit
    def function(x):
        nonlocal count
        count += 1
        box[0] += 1
        return x + x

    for _ in range(4):
        function(doubles([1.0]))
    assert (count, box) == (1, [1])


class Simulation:
    def __init__(self):
        self.x, self.y = doubles([1.0]), doubles([0.0])
        self.time = 0
        self.history = []
        self.rng = np.random.default_rng(0)
        self.numbers = iter(range(100))

    def swap(self):
        wp.launch(decay, 1, [self.x, 0.5, self.y])
        self.x, self.y = self.y, self.x

    def count(self):
        self.time += 1
        if self.time % 5 == 0:
            self.x *= 3.0

    def log(self):
        self.x *= 2.0
        self.history.append(wp.clone(self.x))

    def draw(self):
        self.x.__iadd__(self.rng.random())

    def draw_globally(self):
        self.x.__iadd__(random.random() + np.random.rand())

    def iterate(self):
        self.x.__iadd__(float(next(self.numbers)))


@pytest.mark.parametrize("method", ["swap", "count", "log", "draw", "draw_globally", "iterate"])
def test_a_function_that_changes_python_state_is_right_and_warns_once(method):
    def run(transform):
        random.seed(0)
        np.random.seed(0)
        simulation = Simulation()
        step = transform(getattr(simulation, method))
        for _ in range(12):
            step()
        return simulation.x.item(), [entry.item() for entry in simulation.history]

    with pytest.warns(RuntimeWarning, match="at every call") as caught:
        assert run(wp.jit) == run(lambda f: f)
    assert len(caught) == 1


@pytest.mark.parametrize("make", [wp.optim.Adam, functools.partial(wp.optim.SGD, momentum=0.5, dampening=0.25)])
def test_a_whole_training_step(make):
    def train(transform):
        x = doubles([1.0, -2.0])
        optimiser = make([x], lr=0.1)
        step = transform(lambda target: optimiser.step([wp.value_and_grad(lambda y: (y * y * target).sum())(x)[1]]))
        for k in range(12):
            optimiser.lr = 0.1 if k < 6 else 0.05
            step(doubles([1.0, k]))
        return [*x.list(), optimiser.t]

    close(train(wp.jit), train(lambda f: f))


def test_a_container_that_the_function_changes():
    @dataclasses.dataclass
    class State:
        x: Doubles
        y: Doubles

    @wp.jit
    def step(state):
        wp.launch(decay, 1, [state.x, 0.5, state.y])
        state.x, state.y = state.y, state.x

    state = State(first := doubles([16.0]), doubles([0.0]))
    with pytest.warns(RuntimeWarning, match="changes a container"):
        for _ in range(4):
            step(state)
    assert state.x is first and first.item() == 1.0


@pytest.mark.parametrize("keeper", ["attribute", "cache"])
def test_state_that_the_first_call_makes(keeper):
    holder = types.SimpleNamespace(total=None)
    cached = functools.cache(lambda: doubles([0.0]))

    def accumulate(x):
        if keeper == "attribute" and holder.total is None:
            holder.total = doubles([0.0])
        total = holder.total if keeper == "attribute" else cached()
        wp.launch(add_to, 1, [x, total])
        return wp.clone(total)

    function, calls = counted(accumulate)
    assert [function(doubles([k])).item() for k in range(1, 6)] == [1.0, 3.0, 6.0, 10.0, 15.0]
    assert len(calls) == 2


def test_keeping_an_argument_is_refused():
    holder = types.SimpleNamespace()
    with pytest.raises(RuntimeError, match="cannot keep an array"):
        wp.jit(lambda x: setattr(holder, "last", x) or holder.last)(doubles([1.0]))


def test_it_warns_once_if_it_keeps_tracing():
    function = wp.jit(lambda x, k: x * k)
    with pytest.warns(RuntimeWarning, match="8 times in 8 calls") as caught:
        assert [function(doubles([1.0]), float(k)).item() for k in range(40)] == list(range(40))
    assert len(caught) == 1 and caught[0].filename == __file__


@pytest.mark.parametrize("read", [wp.array.numpy, wp.array.list, wp.array.item, float, str, np.asarray, np.from_dlpack])
def test_a_host_read_is_refused(read):
    with pytest.raises(RuntimeError, match="capture_if"):
        wp.jit(lambda x: read(x + x))(doubles([1.0]))
    assert doubles([1.0]).list() == [1.0]


def test_numpy_scratch_is_read_when_the_plain_function_would():
    @wp.jit
    def total():
        scratch, x, found = np.zeros(1), doubles([0.0]), doubles([0.0])
        for scratch[0] in (1.0, 2.0, 4.0):
            x.assign(scratch)
            found += x
        return found

    assert [total().item() for _ in range(2)] == [7.0, 7.0]


@pytest.mark.cpu_only("only the CPU borrows NumPy arrays")
def test_a_borrowed_array_that_python_changes_is_refused():
    def total():
        scratch, found = np.zeros(1), doubles([0.0])
        for scratch[0] in (1.0, 2.0):
            wp.launch(add_to, 1, [scratch, found])
        return found

    with pytest.raises(RuntimeError, match="NumPy array"):
        wp.jit(total)()


def with_tape(x, y, loss):
    loss.zero_()
    with wp.Tape() as tape:
        wp.launch(decay, 1, [x, 0.5, y])
        wp.launch(square_in_place, 1, [y])
        wp.launch(add_to, 1, [y, loss])
    tape.backward(loss)


def test_a_tape_inside_adds_to_the_gradients_of_the_arguments(both_sizes):
    function, calls = counted(with_tape)
    for k in (2.0, 4.0):
        x, y, loss = (doubles([k], requires_grad=True) for _ in range(3))
        for _ in range(2):
            function(x, y, loss)
        assert (loss.item(), x.grad.item()) == (k * k / 4, k)
    assert len(calls) == 1


@pytest.mark.parametrize("transform", [lambda f: f, wp.jit])
def test_a_stale_gradient_is_reported_as_without_jit(transform):
    def step(y, loss):
        with wp.Tape() as tape:
            wp.launch(square_in_place, 1, [y])
            wp.launch(add_to, 1, [y, loss])
        tape.backward(loss)

    function = transform(step)
    y, loss = doubles([2.0], requires_grad=True), doubles([0.0], requires_grad=True)
    function(y, loss)
    with pytest.warns(wp.GradientWarning, match="an earlier backward pass"):
        function(y, loss)


def test_a_gradient_that_the_function_attaches():
    @wp.jit
    def function(x):
        x.requires_grad = True
        with wp.Tape() as tape:
            loss = (x * x).sum()
        tape.backward(loss)

    arguments = [doubles([k]) for k in (1.0, 2.0, 3.0)]
    for x in arguments:
        function(x)
    assert [x.grad.item() for x in arguments] == [2.0, 4.0, 6.0]


def test_an_open_or_closed_tape_sees_its_writes(both_sizes):
    square = wp.jit(lambda x: wp.launch(square_in_place, 1, [x]))
    square(doubles([1.0], requires_grad=True))
    x = doubles([2.0], requires_grad=True)
    with wp.Tape() as tape:
        square(x)
        loss = (x * x).sum()
    square(x)
    tape.backward(loss)
    assert (x.item(), x.grad.item()) == (16.0, 32.0)


def test_a_failed_check_names_the_line_and_the_next_call_works(both_sizes):
    @wp.kernel
    def gather(x: Doubles, index: wp.array[int], y: Doubles):
        y[wp.tid()] = x[index[wp.tid()]]

    @wp.jit
    def function(x, index):
        wp.launch(gather, 1, [x, index, y := doubles([0.0])])
        return y * y

    with pytest.raises(IndexError, match=r"(?s)index 5 .* y\[wp.tid"):
        function(doubles([3.0]), wp.array([5], dtype=int))
        wp.synchronize()
    assert function(doubles([3.0]), wp.array([0], dtype=int)).item() == 9.0


def test_tracing_needs_no_collection_of_garbage(monkeypatch):
    monkeypatch.setattr("gc.collect", None)
    assert wp.jit(wp.value_and_grad(lambda x: chain(x[0], 3)))([doubles([0.0])])[0].item() > 0.5


def test_threads():
    function = wp.jit(lambda x: wp.sin(x * x).sum())
    device = wp.get_device()
    found = {}

    def work(k):
        with wp.ScopedDevice(device):
            found[k] = {function(doubles([k] * 50)).item() for _ in range(20)}

    threads = [threading.Thread(target=work, args=(k,)) for k in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for k in range(3):
        close(list(found[k]), 50 * np.sin(k * k))


def chain(x, steps):
    for _ in range(steps):
        x = wp.sin(x) * x + 0.5
    return x.sum()


def test_more_steps_compile_no_more_code(monkeypatch):
    function = wp.jit(wp.value_and_grad(chain))
    function(doubles([0.5] * 8), 20)
    code = Planner.code
    monkeypatch.setattr(Planner, "code", lambda self, variant, emit: code(self, variant, None))
    for steps in (200, 33):
        found = function(doubles([0.5] * 8), steps)
        close(found[1].numpy(), wp.value_and_grad(chain)(doubles([0.5] * 8), steps)[1].numpy())
    assert "repeat 3" in wp.explain(function)


def test_explain_shows_what_was_dropped_fused_and_reused():
    @wp.jit
    def function(x):
        wp.exp(x)
        for _ in range(20):
            x = (x * x)[::-1]
        return wp.sin(x[::-1]) + 1.0

    with pytest.raises(RuntimeError, match="call it first"):
        wp.explain(function)
    function(doubles([1.0] * 1024))
    text = wp.explain(function)
    assert "1 dropped as dead" in text and "fused: " in text and "16,384 bytes" in text


def test_a_checkpoint_bounds_the_memory():
    def loss(x, snapshots):
        wp.autograd.checkpoint(lambda t: wp.copy(x, wp.sin(x)), 100, snapshots)
        return x.sum()

    function = wp.jit(wp.value_and_grad(loss))
    exact = wp.value_and_grad(loss)(doubles([1.0] * 128), 10)[1]
    close(function(doubles([1.0] * 128), 10)[1].numpy(), exact.numpy())
    assert function._latest.executable.temporary_bytes < 60 * 1024


@wp.jit
def doubled(x):
    return x + x


class Scaled:
    def __init__(self, scale):
        self.scale = scale

    @wp.jit
    def apply(self, x):
        return x * self.scale


def test_methods_and_pickles():
    assert [Scaled(k).apply(doubles([1.0])).item() for k in (2.0, 3.0, 4.0)] == [2.0, 3.0, 4.0]
    assert pickle.loads(pickle.dumps(doubled)) is doubled and doubled.__name__ == "doubled"
    function = pickle.loads(pickle.dumps(wp.jit(wp.value_and_grad(chain))))
    assert function(doubles([0.0]), 0)[1].item() == 1.0
    owner = Scaled(2.0)
    owner.quick = wp.jit(owner.apply)
    twin = copy.deepcopy(owner)
    twin.scale = 3.0
    assert twin.quick(doubles([1.0])).item() == 3.0


def test_a_function_may_use_a_proxy_that_answers_to_any_name():
    class Constants:
        __slots__ = ()

        def __getattr__(self, name):
            return 3.0

    constants = Constants()
    assert wp.jit(lambda x: x * constants.scale)(wp.ones(1)).list() == [3]
