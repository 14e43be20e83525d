"""A disk of the test's own, and what a power cut would leave of it."""

import contextlib
import subprocess

import pytest


def _run(*argv):
    subprocess.run(argv, check=True, capture_output=True, timeout=60)


class Disk:
    def __init__(self, folder, mounts):
        self.path = folder / "disk"
        self._folder, self._mounts = folder, mounts

    def cut_power(self):
        """Copies the device, which lacks all that is only in the kernel's memory."""
        _run("cp", "--sparse=always", self._folder / "before.img", self._folder / "after.img")

    def power_on(self):
        """That copy takes the disk's place."""
        self.mount("after.img")

    def mount(self, image):
        _run("mount", "-o", "loop,commit=600", self._folder / image, self.path)
        self._mounts.callback(_run, "umount", "--lazy", self.path)


@contextlib.contextmanager
def disk_to_cut(folder, size="64M"):
    with contextlib.ExitStack() as mounts:
        disk = Disk(folder, mounts)
        disk.path.mkdir()
        try:
            _run("mkfs.ext4", "-q", folder / "before.img", size)
            disk.mount("before.img")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("cannot make and mount a file system")
        yield disk
