"""The properties of every message that dualplane publishes."""

import itertools

from aiormq import spec
from pamqp.common import FieldTable

from dualplane.runtime.data.rabbit import layout

# aiormq matches a returned message by its id, and would otherwise draw a random one for each.
_message_ids = itertools.count()


def properties(*, persistent: bool, headers: FieldTable | None = None) -> spec.Basic.Properties:
    return spec.Basic.Properties(
        content_type=layout.CONTENT_TYPE,
        delivery_mode=2 if persistent else 1,
        message_id=str(next(_message_ids)),
        headers=headers,
    )
