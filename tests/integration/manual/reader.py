"""Follows a page of the manual as its reader would: saves its files, types its commands, and runs its snippets."""

import ast
import contextlib
import os
import re
import signal
import subprocess
import sys
from typing import NamedTuple

from tests.support.paths import PROJECT
from tests.support.waiting import until

_SNIPPET = (
    "import ast, asyncio, inspect, sys\n"
    f"code = compile(sys.argv[1], 'snippet', 'exec', {ast.PyCF_ALLOW_TOP_LEVEL_AWAIT})\n"
    "done = eval(code, {'jpeg': open('photo.jpg', 'rb').read()})\n"
    "inspect.iscoroutine(done) and asyncio.run(done)"
)


class Step(NamedTuple):
    kind: str
    """`file`, `command` or `snippet`."""
    text: str
    shown: tuple[str, ...] = ()
    """What the page says that the command prints."""


def steps_of(page):
    steps = []
    for language, block in re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```$", (PROJECT / page).read_text()):
        if re.match(r"# \w+\.\w+\n", block):
            steps.append(Step("file", block))
        elif language == "sh":
            steps += [Step("command", re.sub(r" +# .*", "", line)) for line in block.splitlines() if line]
        elif language == "console":
            for command, *shown in map(str.splitlines, re.split(r"(?m)^\$ ", block)[1:]):
                steps.append(Step("command", command, tuple(shown)))
        else:
            assert language == "python", f"{page} has a block that cannot be run:\n{block}"
            steps.append(Step("snippet", block))
    return steps


class Reader:
    """Has a shell in `folder`, whose variables last from one command to the next."""

    def __init__(self, folder, variables):
        self.folder = folder
        self.env = os.environ | variables | {"PYTHONUNBUFFERED": "1"}

    def save(self, text):
        (self.folder / text.split()[1]).write_text(text)

    def type(self, command):
        kept = self.folder / "variables"
        output = self._run(["bash", "-ec", f'{command}\nenv -0 > "$0"', kept])
        self.env = dict(each.split("=", 1) for each in kept.read_text().split("\0") if each)
        return output

    def run_snippet(self, code):
        """It may await at its top level, and `jpeg` is the folder's photo.jpg."""
        return self._run([sys.executable, "-c", _SNIPPET, code])

    def watch(self, command, lines):
        """Runs it until it has printed lines like these, whatever their numbers, and then presses Ctrl-C."""
        patterns = [re.sub(r"\d+", r"\\d+", re.escape(line)) for line in lines]
        with self.started(command) as (process, log):
            until(lambda: process.poll() is not None or _has_all(log.read_text(), patterns))
            assert _has_all(log.read_text(), patterns), f"{command} printed:\n{log.read_text()}"
            process.send_signal(signal.SIGINT)
            process.wait(60)
        return log.read_text()

    @contextlib.contextmanager
    def started(self, command):
        log = self.folder / f"{re.sub(r'[^a-z]+', '-', command)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                ["bash", "-c", f"exec {command}"], cwd=self.folder, env=self.env, stdout=output, stderr=output
            )
        try:
            yield process, log
        finally:
            process.kill()
            process.wait()

    def _run(self, argv):
        done = subprocess.run(argv, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, f"{argv[2:]} failed:\n{done.stdout}{done.stderr}"
        return done.stdout


def _has_all(text, patterns):
    return all(re.search(f"(?m)^{pattern}$", text) for pattern in patterns)
