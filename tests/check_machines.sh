#!/usr/bin/env bash
# Builds the working tree as other machines would, without CUDA, and runs `doctor` on each build.
#
#   tests/check_machines.sh FOLDER [arm | clang] [ARGUMENTS OF pytest]
#
#   arm      Linux on aarch64, without Triton, under qemu. It needs uv, and Debian's packages
#            g++-aarch64-linux-gnu and qemu-user. Python and the dependencies, 1.5 GB, are kept in FOLDER.
#   clang    a compiler without OpenMP, like Apple's. It needs clang++.
#
# Run it in the environment that tests/run.sh makes. Tests run only if there are arguments for pytest.
set -euo pipefail

if [[ $# -eq 0 || $1 == -* ]]; then
    sed -n '2,10s/^# \?//p' "$0" >&2
    exit 2
fi
mkdir -p "$1"
folder=$(realpath "$1")
shift
machines=(arm clang)
if [[ ${1:-} =~ ^(arm|clang)$ ]]; then machines=("$1") && shift; fi
pytest_arguments=("$@")
checkout=$(cd "$(dirname "$0")/.." && pwd)
unset PYTHONPATH

# Unpacks Debian's Python for Arm into the folder $1. apt keeps its state there too, so this needs no root.
unpack_arm_python() {
    mkdir -p "$1"/apt/{lists,archives}/partial
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1)
    apt+=(-o Dir::State="$1/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$1/apt")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3 libpython3-dev libstdc++6 libgomp1
    for package in "$1"/apt/archives/*.deb; do dpkg --extract "$package" "$1"; done
    [[ -e $1/lib ]] || ln -s usr/lib "$1/lib"  # Debian 13 leaves this link to another package.
    # With -0, Python takes this script for itself, so the processes that it starts are emulated too.
    cat >"$1/usr/bin/emulated-python" <<SCRIPT
#!/bin/sh
exec qemu-aarch64 -cpu neoverse-n1 -L "$1" -0 "\$0" "$1/usr/bin/python3" "\$@"
SCRIPT
    chmod +x "$1/usr/bin/emulated-python"
}

# Builds a copy of the tree in the folder $1, for the Python $2 and with the compiler $3, and checks it.
build_and_check() {
    rm -rf "$1" && mkdir -p "$1" && cd "$1"
    git -C "$checkout" ls-files -z --cached --others --exclude-standard |
        tar -C "$checkout" --null --files-from=- --ignore-failed-read -c | tar -x
    CXX=$3 FASTFAGCN_CUDA=OFF "$2" setup.py build_ext --inplace >build.log 2>&1 || { cat build.log && exit 1; }
    "$2" -m fastfagcn doctor | tee doctor.log
    if [[ ${#pytest_arguments[@]} -gt 0 ]]; then "$2" -m pytest -q "${pytest_arguments[@]}"; fi
}

check_arm() {
    local root=$folder/arm-root
    local python=$root/usr/bin/emulated-python
    [[ -x $python ]] || unpack_arm_python "$root"
    # PyPI's torch 2.9.1 for Arm is a CPU build, where later ones bring several GB of CUDA.
    uv pip install --quiet --target "$root/usr/lib/python3/dist-packages" --only-binary :all: \
        --python-platform aarch64-manylinux_2_28 --python-version "$("$python" --version | cut -d' ' -f2)" \
        --requirements "$checkout/pyproject.toml" --excludes <(echo triton) \
        torch==2.9.1 setuptools pybind11 pytest hypothesis
    # Debian's pyconfig.h includes one for the processor, which lies beside Python's own headers.
    CXXFLAGS="-idirafter $root/usr/include" build_and_check "$folder/arm" "$python" aarch64-linux-gnu-g++
    grep -q "^cpu: aarch64" doctor.log
    echo -n "NEON multiply-adds of four floats in the kernels: "
    aarch64-linux-gnu-objdump --disassemble fastfagcn/_native*.so | grep -c 'fmla.*\.4s'
}

check_clang() {
    build_and_check "$folder/clang" python3 "$checkout/tests/kernels/clang_without_openmp"
    grep "Building one-threaded CPU kernels" build.log
    grep -q "one thread, as its compiler had no OpenMP" doctor.log
}

for machine in "${machines[@]}"; do
    echo "== $machine"
    "check_$machine"
done
