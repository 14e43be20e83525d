"""Where scripts/install-system-tools puts things, and how the tests run a program."""

import os
import shutil
import subprocess

from tests.support.paths import PROJECT

TOOLS = PROJECT / ".venv" / "system"
PROGRAMS = TOOLS / "programs"
DEBIAN = TOOLS / "root"
WHEELS = TOOLS / "wheels"
PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])


def program(name):
    found = shutil.which(name, path=PATH)
    assert found, f"{name} is missing; `make test-system` installs it"
    return found


def run(*words, check=True, input="", timeout=420, **options):
    words = [str(word) for word in words]
    done = subprocess.run(words, input=input, capture_output=True, text=True, timeout=timeout, **options)
    assert not (check and done.returncode), f"{words}: {done.returncode}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done
