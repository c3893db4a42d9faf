# Sourced by quickstart and test, from the project's root: makes .venv, and fetches programs into .tools.

has_gpu() { nvidia-smi -L 2>/dev/null | grep -q GPU; }

# make_environment EXTRAS: installs the project into .venv, again only when setup.cfg has changed.
make_environment() {
  local stamp=".venv/installed-$1" python
  if [ ! -x .venv/bin/python ]; then
    for python in ${PYTHON:-} python3 python3.13 python3.12 python3.11 ""; do
      [ -z "$python" ] || ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || break
    done
    [ -n "$python" ] || { echo "Python 3.11 or newer is needed. Install it, or name it in PYTHON." >&2; return 1; }
    "$python" -m venv .venv || { rm -rf .venv; return 1; }
  fi
  cmp -s setup.cfg "$stamp" && return
  echo "Installing into .venv; the first time takes a few minutes." >&2
  # Where pip is offered a CPU build of this release it takes that, and saves gigabytes of CUDA libraries.
  has_gpu || .venv/bin/python -c 'import torch' 2>/dev/null || .venv/bin/pip install -q torch==2.13.0
  .venv/bin/pip install -q -e ".[$1]"
  cp setup.cfg "$stamp"
}

# conda_install NAME ARGUMENTS...: a conda-forge package into .tools/NAME. Fails if there is no conda-like tool.
conda_install() {
  local prefix="$PWD/.tools/$1" tool
  shift
  [ ! -d "$prefix" ] || return 0
  tool=$(command -v micromamba || command -v mamba || command -v conda) || return 1
  "$tool" create -q -y -p "$prefix" --override-channels -c conda-forge "$@" >&2 || { rm -rf "$prefix"; return 1; }
}

# apt_install PACKAGE...: only as root on a Debian-like system.
apt_install() {
  [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null || return 1
  apt-get update -qq >&2 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >/dev/null
}

ask_nsys() { .venv/bin/python -P -c "from harness.analysis.trace.read.nsys import find_nsys; print(find_nsys().$1)" 2>/dev/null; }

# Uses the machine's nsys, else the one inside Nsight Compute. Fails if none can make a report.
provide_nsys() {
  if ! ask_nsys path >/dev/null; then
    conda_install nsys --no-deps nsight-compute=2025.3.1.4 || return 1
    export HARNESS_NSYS="$PWD/.tools/nsys"
    ln -sf "$(ask_nsys path)" .venv/bin/nsys  # for an activated .venv
  fi
  { ask_nsys "check_importer()" || { apt_install libdw1 && ask_nsys "check_importer()"; }; } >/dev/null
}
