"""A disk of the test's own, and what a power cut would leave of it."""

import contextlib
import subprocess

import pytest


def _run(*argv):
    subprocess.run(argv, check=True, capture_output=True, timeout=60)


@contextlib.contextmanager
def _mounted(image):
    (path := image.with_suffix("")).mkdir()
    try:
        _run("mount", "-o", "loop,commit=600", image, path)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("cannot mount a loop device")
    try:
        yield path
    finally:
        _run("umount", "--lazy", path)


@contextlib.contextmanager
def disk_to_cut(folder, size="64M"):
    """Yields its path, and a call that mounts a copy of its device: without all that was only in memory."""
    image = folder / "before.img"
    try:
        _run("mkfs.ext4", "-q", image, size)
    except OSError:
        pytest.skip("mkfs.ext4 is not installed")
    with contextlib.ExitStack() as mounts:

        def cut():
            _run("cp", "--sparse=always", image, folder / "after.img")
            return mounts.enter_context(_mounted(folder / "after.img"))

        yield mounts.enter_context(_mounted(image)), cut
