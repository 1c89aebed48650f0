#!/usr/bin/env bash
# Run tests on another platform or with other versions, which are set up under build/platforms on first use.
# Usage: scripts/test_on.sh arm|windows|oldest|newest [pytest's arguments, in place of the core tests]
set -euo pipefail
cd "$(dirname "$0")/.."
platform=${1:?name a platform: arm, windows, oldest or newest}
shift
root=$PWD/build/platforms/$platform
unset PYTHONHOME PYTHONDONTWRITEBYTECODE

# What depends on the processor, the system or Python's C API. An emulator runs LLVM many times more slowly.
core=(
    tests/backends/test_{pool,edges,stacks,cache}.py
    tests/frontend/test_printing.py
    tests/runtime/test_{launchers,arrays}.py
    tests/autodiff/test_control_flow.py
    tests/interop/test_dlpack.py
    tests/functions/test_custom.py
)
wider=(tests/functions tests/runtime tests/types tests/frontend/test_definitions.py tests/gradients/test_seeds.py)

fail() {
    echo "$0: $1" >&2
    exit 1
}

# The least version of a requirement in pyproject.toml.
least() { sed -nE "s/^(requires-python|dependencies) = .*\"$1>=([0-9.]+).*/\2/p" pyproject.toml; }

conda_forge() {
    command -v micromamba >/dev/null || fail "this needs micromamba, to get $1 from conda-forge"
    micromamba create --yes --quiet --prefix "$root/python" --override-channels --channel conda-forge "$@"
}

# Install wheels for another platform, with this machine's pip.
foreign_wheels() {
    "${PYTHON:-python3}" -m venv "$root/pip"
    "$root/pip/bin/pip" install --quiet --disable-pip-version-check --no-compile --only-binary :all: --target "$root/site" \
        "$@" numpy llvmlite pytest pytest-timeout ml_dtypes
}

# Unpack Debian's packages for an architecture into a folder of that name, which needs no privileges.
unpack_debian() {
    local architecture=$1 apt=$root/apt/$1
    shift
    mkdir -p "$apt"/{lists,archives}/partial
    touch "$apt/status"
    local options=(-qq -o "Dir::State::lists=$apt/lists" -o "Dir::State::status=$apt/status" -o "Dir::Cache=$apt"
        -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture" -o Debug::NoLocking=1)
    apt-get "${options[@]}" update
    apt-get "${options[@]}" install --download-only --no-install-recommends "$@"
    for package in "$apt"/archives/*.deb; do dpkg -x "$package" "$root/$architecture"; done
}

set_up_arm() {
    command -v apt-get >/dev/null || fail "this needs Debian, whose packages supply qemu and Python for Arm"
    unpack_debian "$(dpkg --print-architecture)" qemu-user-static
    unpack_debian arm64 python3 libstdc++6 zlib1g
    [[ -e $root/arm64/lib ]] || ln -s usr/lib "$root/arm64/lib"
    local python qemu
    python=$(readlink -f "$root/arm64/usr/bin/python3")
    qemu=$(echo "$root"/*/usr/bin/qemu-aarch64-static)
    foreign_wheels --python-version "${python##*python}" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64
    # Python takes this script for its executable, so the processes that tests start are emulated too.
    printf '#!/bin/sh\nPYTHONHOME="%s" exec "%s" -cpu neoverse-n1 -L "%s" -0 "$0" "%s" "$@"\n' \
        "$root/arm64/usr" "$qemu" "$root/arm64" "$python" >"$root/run"
    chmod +x "$root/run"
}

run_arm() { PYTHONPATH=$PWD/src:$root/site "$root/run" "$@"; }

set_up_windows() {
    command -v wine >/dev/null || fail "this needs Wine: on Debian, install the packages wine and wine64"
    CONDA_OVERRIDE_WIN=10 conda_forge python=3.11 --platform win-64
    rm -rf "$root/python/lib"  # Wine cannot tell it from `Lib`.
    foreign_wheels --python-version 3.11 --platform win_amd64 colorama 'numpy<2'  # Wine 8 cannot load NumPy 2.
}

# Python under Wine needs pipes for its standard streams.
run_windows() {
    : | WINEPREFIX=$root/wine WINEDEBUG=-all WINEPATH="Z:$root/python/Library/bin" PYTHONPATH="Z:$PWD/src;Z:$root/site" \
        wine "$root/python/python.exe" "$@" 2>&1 | cat
}

install_here() {
    "$root/python/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile --only-binary :all: \
        --editable '.[native]' pytest pytest-timeout "$@"
}

set_up_oldest() {
    local version
    version=$(least "")
    "python$version" -m venv "$root/python" 2>/dev/null || conda_forge "python=$version" pip
    install_here "numpy==$(least numpy)" "llvmlite==$(least llvmlite)"
}

run_oldest() { PYTHONPATH=$PWD/src "$root/python/bin/python" "$@"; }

set_up_newest() {
    conda_forge python pip
    install_here
}

run_newest() { run_oldest "$@"; }

declare -F "set_up_$platform" >/dev/null || fail "there is no platform '$platform': choose arm, windows, oldest or newest"
if [[ ! $root/ready -nt pyproject.toml ]]; then
    rm -rf "$root"
    mkdir -p "$root"
    "set_up_$platform"
    touch "$root/ready"
fi
if (($# == 0)); then
    set -- "${core[@]}"
    [[ $platform != *est ]] || set -- "$@" "${wider[@]}"
fi
"run_$platform" -c 'import llvmlite, numpy, platform as p
print(p.system(), p.machine(), "Python", p.python_version(), "NumPy", numpy.__version__, "llvmlite", llvmlite.__version__)'
"run_$platform" -m pytest -p no:cacheprovider -rfEs --timeout 1800 "$@"
