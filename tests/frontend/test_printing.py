import pytest

import treadle as wp


@wp.struct
class Pair:
    count: int
    on: bool


def printed(capfd, python, *args, dim=1):
    wp.launch(wp.kernel(python), dim, args)
    return capfd.readouterr().out


def test_print_shows_each_kind_of_value(capfd):
    def show(x: float, on: bool):
        print(x, wp.int8(-1), wp.uint64(-1), on, not on)
        print(wp.vec2(x, 2.0))
        print(wp.mat22(1.0, 2.0, 3.0, x))
        print(Pair(3, on), (1, x))

    lines = [
        "0.25 -1 18446744073709551615 True False",
        "0.25 2 ",
        "1 2 ",
        "3 0.25 ",
        "Pair(count=3, on=True) (1, 0.25)",
    ]
    assert printed(capfd, show, 0.25, True).splitlines() == lines


def test_each_thread_prints_a_whole_line(capfd):
    def show():
        if wp.tid() % 3 == 0:
            print("thread", wp.tid())

    assert sorted(printed(capfd, show, dim=40).splitlines()) == sorted(f"thread {i}" for i in range(0, 40, 3))


def test_printf_takes_the_width_of_a_number_from_its_type(capfd):
    def show(big: wp.int64, x: wp.float16):
        wp.printf("%d|%5ld|%u|%#x|%c|%-4s|%.2f|100%%\n", big, 7, -1, 255, 65, "ab", x)

    assert printed(capfd, show, 2**40, 1.5) == f"{2**40}|    7|4294967295|0xff|A|ab  |1.50|100%\n"


def test_floats_print_as_standard_c_has_them(capfd):
    def show(x: float):
        wp.printf("%g %g %.1e %.0f\n", x, x * x, x, 2.5)

    assert printed(capfd, show, 1e20) == "1e+20 inf 1.0e+20 2\n"


def test_strings_stay_text(capfd):
    def show():
        print('%s %n "\\ é')
        wp.printf("%s\n", "%d %n")

    assert printed(capfd, show) == '%s %n "\\ é\n%d %n\n'


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("%n", "does not support"),
        ("%*d", "does not support"),
        ("%1$d", "does not support"),
        ("%99999d", "does not support"),
        ("%", "does not support"),
        ("%s", "cannot print int32"),
        ("%f", "cannot print int32"),
        ("%d %d", "needs 2 values"),
    ],
)
def test_a_format_that_does_not_fit_is_refused(refused, text, reason):
    def show(i: int):
        wp.printf(text, i)  # here

    refused(show, reason, 1)


def test_only_false_expectations_print(capfd):
    def expect(x: float):
        wp.expect_eq(wp.vec2(x), wp.vec2(1.5))
        wp.expect_neq(wp.vec2(x), wp.vec2(1.5, 0.0))
        wp.expect_near(x, 1.4, 0.2)
        wp.expect_eq(x, 2.0)
        wp.expect_neq(x, 1.5)
        wp.expect_near(wp.vec2(x), wp.vec2(1.5, 1.0), tolerance=0.25)
        wp.expect_near(wp.sqrt(-x), 0.0, 1e9)

    lines = printed(capfd, expect, 1.5).splitlines()
    first = expect.__code__.co_firstlineno
    assert [line.partition(": ")[0] for line in lines] == [f"{__file__}:{first + k}" for k in (4, 5, 6, 7)]
    assert lines[0].endswith("expected float32(1.5) to equal float32(2)")
