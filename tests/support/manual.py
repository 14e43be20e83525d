"""Follows a page of the manual as its reader would: saves its files, types its commands, and runs its snippets."""

import ast
import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
from typing import NamedTuple

from dualplane.inference.sources import CATALOG
from tests.support import commands
from tests.support.fakes.cameras import PASSWORD, HttpCamera, encode_clip, scene
from tests.support.paths import PROJECT
from tests.support.samples.models import square_jpeg, write_classifier, write_yolox
from tests.support.waiting import until

_NOT_STEPS = ("text", "json", "ini")
"""What a command prints, what a service sends, and settings."""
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
    name: str = ""
    """Of the file."""


def blocks_of(page):
    """Each fenced block, with its language."""
    found = re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```$", (PROJECT / page).read_text())
    return [(language, textwrap.dedent(block)) for language, block in found]


def steps_of(page):
    steps = []
    for language, block in blocks_of(page):
        if named := re.match(r"# (\w*\.\w+)\n", block):
            steps.append(Step("file", block, name=named[1]))
        elif language == "csv":
            steps.append(Step("file", block, name="cameras.csv"))
        elif language == "sh":
            lines = re.sub(r" *\\\n *|(?<=&&)\n", " ", block).splitlines()
            steps += [Step("command", re.sub(r" +# .*", "", line)) for line in lines if line]
        elif language == "console":
            for command, *shown in map(str.splitlines, re.split(r"(?m)^\$ ", block)[1:]):
                steps.append(Step("command", command, tuple(shown)))
        elif language == "python":
            steps.append(Step("snippet", block))
        else:
            assert language in _NOT_STEPS, f"{page} has a block that cannot be run:\n{block}"
    return steps


def write_clone(folder):
    """As `make demo` leaves a clone, but the cached models are tiny. To the detector, a white square is a person."""
    (folder / ".venv").symlink_to(sys.prefix)
    for name, write in {"detr-resnet-50": write_yolox, "resnet-18": write_classifier}.items():
        write(folder / "cache" / "models" / f"{name}.{CATALOG[name].edition}.onnx")
    (folder / "door.mp4").write_bytes(b"".join(packet for packet, *_ in encode_clip(map(scene, range(50)))))
    (folder / "photo.jpg").write_bytes(square_jpeg(16, 16))
    return {"DUALPLANE_CACHE": str(folder / "cache")}


@contextlib.contextmanager
def walking_camera():
    """Someone walks down the picture and up again, every 6 s. Yields what to put in place of the pages' camera."""
    walk = [square_jpeg(40, y, side=48, size=(128, 160)) for y in (*range(0, 90, 3), *range(90, 0, -3))]
    with HttpCamera(auth="Basic") as camera:
        camera.picture = lambda number: walk[number % len(walk)]
        yield {"rtsp://camera.example/sub": camera.url("stream"), "your password": PASSWORD}


class Reader:
    """Has a shell in `folder`, whose variables last from one command to the next."""

    def __init__(self, folder, variables):
        self.folder = folder
        self.env = os.environ | variables | {"PYTHONUNBUFFERED": "1"}

    def follow(self, page, replacements=None, special=None):
        """Returns what each command printed, and the snippets under `snippets`.

        `replacements` are made in the page's text. `special` has what to do instead of typing a command.
        """
        printed = {"snippets": ""}
        for step in steps_of(page):
            text = step.text
            for written, ours in (replacements or {}).items():
                text = text.replace(written, ours)
            if step.kind == "file":
                with (self.folder / step.name).open("a" if step.name == ".env" else "w") as file:
                    file.write(text)
            elif step.kind == "snippet":
                printed["snippets"] += self.run_snippet(text)
            elif step.text in (special or {}):
                printed[step.text] = special[step.text]()
            else:
                printed[step.text] = self.watch(text, step.shown) if step.shown else self.type(text)
        assert set(special or {}) <= set(printed), f"{page} no longer has {set(special) - set(printed)}"
        return printed

    @contextlib.contextmanager
    def cluster_up(self, command):
        with self.started(f"{command} --port 0") as (process, log):  # The usual port may be a developer's own.
            until(lambda: process.poll() is not None or "dualplane is ready" in log.read_text(), patience_s=120)
            assert process.poll() is None, log.read_text()
            yield
            commands.interrupt(process)

    def type(self, command):
        kept = self.folder / "variables"
        output = self._run(["bash", "-aec", f'{command}\nenv -0 > "$0"', kept])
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


def output_of(printed, start):
    """What the first command that starts so printed."""
    return next(output for command, output in printed.items() if command.startswith(start))


def not_run(reason):
    """For `special`."""
    return lambda: f"not run: {reason}"
