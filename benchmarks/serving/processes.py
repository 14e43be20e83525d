"""The benchmark's namespaces, and the pausing and measuring of an arm's processes. Linux only."""

import contextlib
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

import dualplane
from benchmarks.serving.figures import Memory

_INSIDE = "DUALPLANE_BENCH_ISOLATED"
_UNSHARE = ("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child")
# The shell stays as process 1, to collect orphans. When it ends, the kernel ends all that is left.
_INIT = ("sh", "-c", 'trap : INT; ip link set lo up && "$@"; exit $?', "sh")


def isolate() -> None:
    """Starts this program again where the only network is loopback, since Ray probes outside addresses."""
    if _INSIDE in os.environ:
        return
    try:
        subprocess.run([*_UNSHARE, *_INIT, "true"], check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        sys.exit("cannot make a network namespace; run on Linux with `unshare` and `ip`, as root if need be")
    os.execvpe(_UNSHARE[0], [*_UNSHARE, *_INIT, sys.executable, *sys.orig_argv[1:]], os.environ | {_INSIDE: "1"})


def environment() -> dict[str, str]:
    """Whichever Python an arm runs on, it imports the same dualplane as we do, and starts no thread pools."""
    roots = [Path(__file__).parents[2], *(Path(folder).parent for folder in dualplane.__path__)]
    ours = {"PYTHONPATH": os.pathsep.join(map(str, roots)), "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    return {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")} | ours


def family(pids: Sequence[int]) -> list[psutil.Process]:
    roots = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    return [*roots, *(child for root in roots for child in root.children(recursive=True))]


def listening_ports(pids: Sequence[int]) -> set[int]:
    ours = {process.pid for process in family(pids)}
    sockets = psutil.net_connections("tcp")
    return {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN and each.pid in ours}


def kill(pids: Sequence[int]) -> None:
    for process in family(pids):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@contextlib.contextmanager
def paused(pids: Sequence[int]) -> Iterator[None]:
    processes = family(pids)
    try:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in reversed(processes):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def cpu_s(processes: Sequence[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes if process.is_running())


def memory(processes: Sequence[psutil.Process]) -> Memory:
    """PSS is as if the arm were alone. The kernel's own would share each library's pages with the other arms."""
    own_bytes, rss_bytes, files_bytes = 0, 0, Counter[str]()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            totals = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            own_bytes += 1024 * sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem): +(\d+)", totals, re.MULTILINE)))
            rss_bytes += process.memory_info().rss
            files = (each for each in process.memory_maps() if not each.path.startswith(("[", "/dev/", "/memfd:")))
            files_bytes |= Counter({each.path: each.rss - each.anonymous for each in files})
    return Memory((own_bytes + files_bytes.total()) / 1e6, rss_bytes / 1e6)
