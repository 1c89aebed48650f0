import pytest

import treadle as wp


@pytest.fixture
def results():
    """Launch one thread of a function whose first parameter is an array for its results, and return them."""

    def launch(python, count, *args, dtype=float):
        out = wp.zeros(count, dtype=dtype)
        wp.launch(python if isinstance(python, wp.Kernel) else wp.kernel(python), 1, [out, *args])
        return out.numpy().tolist()

    return launch


@pytest.fixture
def refused():
    """Assert that a kernel does not compile, for a reason, and that the error shows the line marked `# here`."""

    def check(python, reason, *args):
        with pytest.raises(wp.CompileError, match=reason) as caught:
            wp.launch(wp.kernel(python), 1, args)
        assert "# here" in caught.value.positions[-1].text
        return caught.value

    return check
