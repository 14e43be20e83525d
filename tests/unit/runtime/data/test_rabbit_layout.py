"""What is declared where. These need no broker."""

from dualplane.runtime.data.rabbit import layout
from dualplane.schemas.wire.queues import frame_queue, temporary_queue

LIVE = frame_queue("default/door", "live")
WHOLE = {"a": True, "b": True, "c": True}


def declare(queue, queue_nodes, nodes):
    return queue_nodes | {part.name: part.node or "a" for part in layout.missing_parts(queue, queue_nodes, nodes)}


def nodes_of_each_lock(queue_nodes):
    return [
        sorted(queue_nodes[copy] for copy in layout.copies(lock) if copy in queue_nodes) for lock in layout.locks(LIVE)
    ]


def test_a_single_node_gets_classic_queues_and_no_copies():
    parts = layout.missing_parts(LIVE, {}, {})
    assert [part.name for part in parts] == [LIVE.name, *layout.auxiliary_queues(LIVE)]
    assert {(part.arguments["x-queue-type"], part.node) for part in parts} == {("classic", None)}


def test_on_a_cluster_whatever_holds_messages_is_replicated():
    for queue in (LIVE, temporary_queue("default/*", "nonce")):
        holders = [part for part in layout.missing_parts(queue, {}, WHOLE) if part.node is None]
        assert {part.arguments["x-queue-type"] for part in holders} == {"quorum"}
        assert holders[0].arguments["x-overflow"] == "drop-head"


def test_the_third_copy_of_a_lock_waits_for_its_node():
    degraded = WHOLE | {"b": False}
    queue_nodes = declare(LIVE, {}, degraded)
    assert nodes_of_each_lock(queue_nodes) == [["a", "c"]] * 2
    assert layout.missing_parts(LIVE, queue_nodes, degraded) == []
    assert nodes_of_each_lock(declare(LIVE, queue_nodes, WHOLE)) == [["a", "b", "c"]] * 2


def test_a_queue_never_gets_a_second_kind_of_lock():
    assert layout.missing_parts(LIVE, declare(LIVE, {}, {}), WHOLE) == []
    assert layout.missing_parts(LIVE, declare(LIVE, {}, WHOLE), {"a": True, "b": True}) == []
