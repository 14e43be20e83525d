"""What a webhook makes of a reply."""

import pytest

from dualplane.outputs import webhook


@pytest.mark.parametrize(
    ("header", "wait_s"),
    [("7", 7), ("Thu, 01 Jan 1970 00:02:00 GMT", 20), ("9" * 400, 3600), ("-5", 0), ("soon", 0), ("nan", 0), ("", 0)],
)
def test_retry_after_is_seconds_or_a_date(header, wait_s):
    assert webhook.retry_after_s(header, 100.0) == wait_s
