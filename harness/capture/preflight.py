"""What a run needs of this machine. `harness doctor` shows every check; a run makes those that concern it."""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.analysis.base.errors import HarnessError
from harness.analysis.base.secrets import split_environment
from harness.analysis.base.versions import installed
from harness.analysis.runfolder.engines import ENGINES
from harness.analysis.runfolder.profile import Profile
from harness.analysis.trace.read.nsys import Nsys, find_nsys
from harness.config.models import resolve_model
from harness.launch.tracing import user_command
from harness.power.sampler import Sampler

_COMFORTABLE_BYTES = 2**31  # a million kernels take 300 MB, and nsys needs as much again while it works


def check_platform() -> str:
    if sys.platform == "win32":
        raise HarnessError("Capture needs Linux.", "Record there (or in WSL); analysis works here.")
    return f"Python {sys.version.split()[0]} on {sys.platform}"


def check_nsys(option: str | None) -> Nsys:
    nsys = find_nsys(option)
    nsys.check_importer()
    check_libraries(("nvtx",), None)
    return nsys


def check_trace(nsys: Nsys) -> str:
    """Record and export one range, which is the only sure test of an nsys."""
    from harness.analysis.trace import attribute

    program = "import harness\nwith harness.phase('prefill'): pass"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [*user_command(nsys, folder, ()), sys.executable, "-P", "-c", program]
        done = subprocess.run(command, env=split_environment()[0], capture_output=True, text=True, check=False)
        if not (folder / "trace.nsys-rep").exists():
            said = " ".join((done.stderr or done.stdout).split())[-300:]
            raise HarnessError(f"{nsys.path} made no report: {said}", "Install a newer Nsight Systems.")
        nsys.export(folder / "trace.nsys-rep", folder / "trace.sqlite")
        attribute([folder / "trace.sqlite"], classify=lambda _: "")
    return "it records and exports"


def check_power() -> str:
    sampler = Sampler(None, None)
    if sampler.warnings:
        raise HarnessError(" ".join(notice["message"] for notice in sampler.warnings))
    gpus = sampler.describe()
    return "; ".join(f"{gpu['name']}, driver {gpu['driver']}, {gpu['power_source']} power readings" for gpu in gpus)


def check_ollama() -> str:
    from harness.engines.ollama import describe_server

    return describe_server()


def check_libraries(names: tuple[str, ...], extra: str | None) -> str:
    if absent := [name for name in names if not importlib.util.find_spec(name)]:
        how = f"pip install '.[{extra}]'` in harness's checkout" if extra else f"pip install {' '.join(absent)}`"
        raise HarnessError(f"Not installed: {', '.join(absent)}.", f"Run `{how}.")
    return ", ".join(f"{name} {version}" for name, version in installed(*names).items())


def check_engine(profile: Profile) -> None:
    kind = ENGINES[profile.engine]
    check_libraries(kind.libraries, kind.extra)
    if profile.hf.quantize:
        check_libraries(("bitsandbytes", "accelerate"), "hf,quant")
    if profile.engine == "ollama":
        from harness.engines.ollama import check

        check(profile, profile.trace.enabled)
    else:
        resolve_model(profile.model, on_gpu=False)


def check_torch_gpu() -> str:
    """In another process, since importing torch is slow and asking takes a CUDA context."""
    check_libraries(("torch",), "hf")
    question = "import torch; print(torch.version.cuda, torch.cuda.device_count())"
    done = subprocess.run([sys.executable, "-P", "-c", question], capture_output=True, text=True, check=False)
    if done.returncode:
        raise HarnessError(f"torch does not import: {done.stderr.strip().rpartition(chr(10))[2]}", "Reinstall it.")
    cuda, count = done.stdout.split()[-2:]
    if cuda == "None":
        raise HarnessError("torch is a CPU build, so models run on the CPU.", "For a GPU, install a CUDA build.")
    if count == "0":
        raise HarnessError(f"torch (CUDA {cuda}) sees no GPU.", "Check the driver and CUDA_VISIBLE_DEVICES.")
    return f"CUDA {cuda}, {count} GPU(s)"


def check_space(folder: Path) -> str:
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(nearest).free
    if free < _COMFORTABLE_BYTES:
        raise HarnessError(f"Only {free / 2**20:.0f} MiB are free in {nearest}.", "Free some space, or use -o DIR.")
    return f"{free / 2**30:.0f} GiB free in {nearest}"
