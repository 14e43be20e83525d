"""Starts Python processes as forks of one that has the imports done, which saves a second or two for each."""

import gc
import os
from importlib.util import find_spec
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext, ForkServerProcess

# None of these may start a thread or keep a variable that a test sets. Each fork imports pytest as its main module.
_PRELOADED = [
    "pytest",
    "dualplane.cli.main",
    "dualplane.client.blocking",
    "dualplane.gateway.state.model_files",
    "dualplane.inference.model",
]


class _Process(ForkServerProcess):
    """Has the variables of the test that starts it, and not those that the fork server began with."""

    def start(self):
        self._variables = dict(os.environ)
        super().start()

    def run(self):
        gc.freeze()  # Or the collector would touch, and so copy, every shared page.
        os.environ.clear()
        os.environ.update(self._variables)
        super().run()


class _Context(ForkServerContext):
    Process = _Process


FORKS = _Context()
"""A context for `multiprocessing`. Its processes are in the network namespace in which the first was started."""

assert all(map(find_spec, _PRELOADED)), "a module has moved, which the fork server would pass over in silence"
forkserver.set_forkserver_preload(_PRELOADED)
