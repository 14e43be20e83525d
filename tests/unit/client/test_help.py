import inspect
import pydoc
from collections.abc import Iterator
from contextlib import AbstractContextManager

import pytest

from dualplane import client
from dualplane.client import blocking, jobs


@pytest.mark.parametrize(
    "kind",
    [client.Cluster, client.Stream, jobs.Jobs, blocking.Cluster, blocking.Stream, blocking.Results, blocking.Jobs],
)
def test_every_class_and_call_has_help(kind):
    calls = [call for name, call in vars(kind).items() if inspect.isfunction(call) and not name.startswith("_")]
    assert calls
    assert [each.__name__ for each in (kind, *calls) if not each.__doc__] == []


def test_the_help_of_a_blocking_call_shows_what_it_returns():
    assert inspect.signature(blocking.Cluster.publish).return_annotation == AbstractContextManager[blocking.Stream]
    assert inspect.signature(blocking.Jobs.logs).return_annotation == Iterator[bytes]
    assert "Async" not in pydoc.render_doc(blocking.Cluster) + pydoc.render_doc(blocking.Jobs)
