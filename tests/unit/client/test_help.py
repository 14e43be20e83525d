import inspect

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
