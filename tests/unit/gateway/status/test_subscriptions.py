"""What the status says of durable subscriptions, given what the brokers and the workers tell."""

import re
import shlex

import pytest

from dualplane.gateway.status.cluster import Observations, build_status
from dualplane.gateway.status.metrics import subscription_metrics
from dualplane.gateway.status.tenant_view import tenant_view
from dualplane.runtime.data.plane import QueueContents, QueueDepth
from dualplane.runtime.data.rabbit.management import contents_of
from dualplane.schemas.records.cluster import SubscriptionRecord
from dualplane.schemas.wire.queues import durable_queue
from dualplane.schemas.wire.reasons import HELD_BACK, LOSES_RESULTS
from tests.support.fakes.status import running_streams

QUEUE = durable_queue("shop/tills", "shop/*")


def holding(percent, **more):
    return [QueueContents(10, percent, 100, **more)]


def status_with(backlogs, *streams, reason=None, pattern="shop/till-*"):
    cluster = running_streams(*streams, reason=reason)
    for name in backlogs:
        cluster.put(SubscriptionRecord(name=name, pattern=pattern))
    status = build_status(cluster.records, cluster.membership, Observations(backlogs=backlogs), 0.0)
    return status.model_copy(
        update={"problems": [each for each in status.problems if each.subscription or each.streams]}
    )


@pytest.mark.parametrize(
    ("brokers", "words"),
    [
        ([], None),
        (holding(None), None),
        (holding(24), None),
        (holding(25), "it is 25% full, with 10 messages unread and no reader"),
        (holding(49, has_consumer=True), None),
        (holding(50, has_consumer=True, unacknowledged=32), "it is 50% full, with 42 messages unread and a reader"),
        (holding(1) + holding(60), "it is 60% full, with 20 messages unread"),
        (holding(103), "it is full"),
    ],
)
def test_it_is_a_problem_well_before_it_is_full(brokers, words):
    problems = status_with({"shop/tills": brokers}).problems
    assert [each.message.startswith(words) for each in problems] == ([True] if words else [])


def test_only_its_own_tenant_is_shown_it():
    status = status_with({"shop/tills": holding(60)})
    shop, yard = tenant_view(status, "shop"), tenant_view(status, "yard")
    assert [each.subject for each in shop.problems] == ["subscription shop/tills"]
    assert (len(shop.subscriptions), yard.subscriptions, yard.problems) == (1, [], [])


@pytest.mark.parametrize("reason", [HELD_BACK, LOSES_RESULTS])
@pytest.mark.parametrize(
    ("first", "second", "subject"),
    [
        (holding(100), holding(10), "subscription shop/a"),
        (holding(None), [QueueContents(0, 0, 100)], "subscription shop/a"),
        (holding(None), holding(None), "2 streams of shop"),
    ],
)
def test_the_streams_that_it_refuses_are_listed_under_it_if_it_can_be_told(reason, first, second, subject):
    streams = ["shop/till-1", "shop/till-2"]
    [problem] = status_with({"shop/a": first, "shop/b": second}, *streams, reason=reason).problems
    assert (problem.subject, problem.streams) == (subject, streams)
    assert "`dualplane subscription " in problem.fix


def test_its_fix_can_be_pasted_into_a_shell():
    name, pattern = "shop/-it's $HOME", "shop/a; b*"
    [problem] = status_with({name: holding(60)}, pattern=pattern).problems
    assert [shlex.split(command) for command in re.findall("`(.*?)`", problem.fix)] == [
        ["dualplane", "tail", pattern, "--durable", name],
        ["dualplane", "subscription", "delete", name, "--force"],
    ]


def test_the_metrics_leave_out_what_no_broker_has_told():
    status = status_with({"shop/a": holding(60, has_consumer=True), "shop/b": holding(None), "shop/c": []})
    samples = [sample for metric in subscription_metrics(status.subscriptions) for sample in metric.samples]
    values = {
        (each.name.removeprefix("dualplane_subscription_"), each.labels["subscription"]): each.value for each in samples
    }
    assert values == {
        ("backlog", "a"): 10,
        ("backlog", "b"): 10,
        ("backlog_bytes", "a"): 60,
        ("fill_ratio", "a"): 0.6,
        ("readers", "a"): 1,
        ("readers", "b"): 0,
    }


@pytest.mark.parametrize(
    ("waiting", "statistics", "sizes"),
    [
        (5, {}, (None, QUEUE.max_bytes)),
        (5, {"messages": 0, "messages_ready": 0, "effective_policy_definition": []}, (None, QUEUE.max_bytes)),
        (0, {"messages_ready": 2, "message_bytes_ready": 200}, (0, QUEUE.max_bytes)),
        (5, {"messages_ready": 2, "message_bytes_ready": 200}, (500, QUEUE.max_bytes)),
        (5, {"messages": 2, "message_bytes": 200, "effective_policy_definition": {"max-length-bytes": 9}}, (500, 9)),
        (5, {"messages": 2, "message_bytes": 200, "effective_policy_definition": {"max-length": 10}}, (500, 1000)),
    ],
)
def test_sizes_follow_the_present_count_and_the_brokers_policies(waiting, statistics, sizes):
    contents = contents_of(QUEUE, QueueDepth(waiting, has_consumer=False), statistics)
    assert (contents.waiting_bytes, contents.max_bytes) == sizes


def test_the_reader_is_the_active_consumer_while_there_is_one():
    consumers = [{"active": each == "b", "channel_details": {"peer_host": each}} for each in "ab"]
    statistics = {"consumer_details": consumers, "messages_unacknowledged": 32}
    present, gone = (contents_of(QUEUE, QueueDepth(0, has_consumer), statistics) for has_consumer in (True, False))
    assert [(each.consumer_host, each.unacknowledged) for each in (present, gone)] == [("b", 32), (None, 0)]
