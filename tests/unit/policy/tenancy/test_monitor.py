"""The scheduler's and the monitor's decisions, on workers that do as they are told at once."""

from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dualplane.gateway.status.cluster import Observations, build_status
from dualplane.policy.placement.pool import Pool
from dualplane.policy.tenancy.commitments import Commitments
from dualplane.policy.tenancy.entitlements import Tenancy
from dualplane.policy.tenancy.monitor import LoadMonitor
from dualplane.policy.tenancy.reclaiming import COOL_DOWN_S, PAUSE_AFTER_S
from dualplane.schemas.control.heartbeat import ModelReport, StreamReport
from dualplane.schemas.control.messages import COMPUTE
from dualplane.schemas.names import tenant_of
from dualplane.schemas.records.cluster import Assignment, ModelRecord, StreamRecord, TenantRecord
from dualplane.schemas.site.spec import StreamSpec
from tests.support.fakes.cluster import MODEL, FakeCluster, device, loaded

WORKER_FPS = 100
RESERVABLE_FPS = 90


class Site(FakeCluster):
    def __init__(self, workers, **tenants):
        super().__init__()
        self.monitor, self.terms, self._shifts = LoadMonitor(), {}, []
        self.member("migrator", "migrator")
        for number in range(workers):
            self.worker(f"w{number}", 1 / WORKER_FPS)
        for name, spec in tenants.items():
            self.put(TenantRecord(name=name, spec=spec))

    def run(self, seconds):
        for _ in range(int(seconds)):
            self.schedule(requests=self._shifts)
            for moving in [each for each in self.assignments() if each.move]:
                self.put(moving.model_copy(update={"worker": moving.move.target, "move": None}))
            for name, beat in self.beating.items():
                reports = [self._report(each.name) for each in self.assignments() if each.worker == name]
                self.beating[name] = beat.model_copy(update={"streams": reports})
            sharing, self._shifts = self.monitor.review(self.records, self.membership, self.now_s)
            self.terms = {worker: each.terms for worker, each in sharing.items()}

    def assignments(self):
        return list(self.records.of(Assignment).values())

    def fps(self, stream):
        return self.records.of(StreamRecord)[stream].spec.fps

    def _report(self, stream):
        return StreamReport(stream=stream, epoch=self.records.epoch(stream), state="running", fps=self.fps(stream))


@st.composite
def sites(draw):
    """Three tenants arrive one after another, so the first may have borrowed everything."""
    tenths = sorted(draw(st.lists(st.integers(0, 10), min_size=3, max_size=3)))
    guarantees = dict(zip("abc", ((high - low) / 10 for low, high in pairwise([0, *tenths])), strict=True))
    specs = {name: {"guaranteed": share, "weight": draw(st.integers(1, 4))} for name, share in guarantees.items()}
    site = Site(draw(st.integers(1, 3)), **specs)
    for tenant in draw(st.permutations("abc")):
        yields = draw(st.booleans())
        for number, fps in enumerate(draw(st.lists(st.integers(5, 30), max_size=9))):
            site.stream(f"{tenant}/{number}", fps=fps, min_fps=1 if yields else fps)
        site.run(1)
    site.run(PAUSE_AFTER_S + COOL_DOWN_S + 4)
    return site, guarantees


@settings(max_examples=60)
@given(sites())
def test_nothing_is_promised_twice_no_owner_is_short_while_a_borrower_runs_and_no_room_idles(settled):
    site, guarantees = settled
    declared, on_worker, placed = Counter(), Counter(), Counter()
    for each in site.assignments():
        declared[tenant_of(each.name)] += site.fps(each.name)
        on_worker[each.worker] += site.fps(each.name)
        placed[each.worker, tenant_of(each.name)] += site.fps(each.name)
    owed_fps = {tenant: share * RESERVABLE_FPS * len(site.terms) for tenant, share in guarantees.items()}

    for terms in site.terms.values():
        assert sum(own.guaranteed[COMPUTE] + own.reserved[COMPUTE] for own in terms.values()) <= 1 + 1e-6

    owners = {tenant for tenant, fps in declared.items() if fps <= owed_fps[tenant]}
    for (worker, tenant), fps in placed.items():
        if tenant in owners and worker is None:  # Only for want of room in one piece, among other owners.
            assert all(declared[other] - placed[None, other] <= owed_fps[other] + 30 for other in declared)
        elif tenant in owners and len(declared) > 1:
            assert WORKER_FPS * site.terms[worker][tenant].guaranteed[COMPUTE] >= fps - 1e-6

    room_fps = max(RESERVABLE_FPS - on_worker[worker] for worker in site.terms)
    assert all(each.worker or site.fps(each.name) >= room_fps for each in site.assignments())


def test_declared_rates_past_a_ceiling_are_refused_with_the_reason():
    site = Site(2, capped={"ceiling": 0.25})
    for number in range(3):
        site.stream(f"capped/{number}", fps=20)
    site.run(2)
    assert [each.reason for each in site.assignments() if each.refused] == [
        "tenant capped has a ceiling of 25%, and needs 33%; lower fps, or raise it"
    ]


def test_a_stream_beyond_every_guarantee_displaces_a_borrower_only_up_to_its_weight():
    site = Site(1, early={}, late={"weight": 2})
    for tenant in ("early", "late"):
        for number in range(9):
            site.stream(f"{tenant}/{number}", fps=9.9)
        site.run(2)
    assert Counter(tenant_of(each.name) for each in site.assignments() if each.worker) == {"early": 9, "late": 6}
    assert [round(own.reserved[COMPUTE], 1) for own in site.terms["w0"].values()] == [0.3, 0.7]


def test_guarantees_shrink_in_proportion_with_the_pool_and_the_status_says_so():
    site = Site(0, a={"guaranteed": {"cpu": 6}}, b={"guaranteed": {"cpu": 2}})
    for name in ("w0", "w1"):
        site.worker(name, 0.01, slots=4)
    site.run(1)
    assert "tenants" not in {
        each.subject for each in build_status(site.records, site.membership, Observations(), 0.0).problems
    }
    del site.beating["w1"]
    site.run(30)
    status = build_status(site.records, site.membership, Observations(), 0.0)
    assert {each.name: each.guaranteed for each in status.tenants} == {"a": 0.75, "b": 0.25, "default": 0}
    assert any("add up to 8 cpu, but the pool has 4, so they have shrunk" in each.message for each in status.problems)


def paused(site):
    return Counter(tenant_of(each.name) for each in site.assignments() if each.paused)


def test_a_paused_stream_takes_back_its_guarantee_and_an_edit_meanwhile_gets_an_answer():
    site = Site(1, a={}, b={"guaranteed": 0.9})
    for tenant in "ab":
        for number in range(4):
            site.stream(f"{tenant}/{number}", fps=20, min_fps=20)
        site.run(10)
    assert paused(site) == {"a": 3}
    site.stream("a/0", fps=20, min_fps=20, deadline=2)
    site.run(1)
    assert site.records.revision(Assignment, "a/0") == site.records.epoch("a/0")
    site.put(TenantRecord(name="a", spec={"guaranteed": 0.9}))
    site.put(TenantRecord(name="b"))
    site.run(30)
    assert paused(site) == {"b": 3}


def test_a_ceiling_by_type_keeps_streams_off_workers_without_that_type():
    site, gpu = Site(1, capped={"ceiling": {"cpu": 1}}), device("cuda:0", "NVIDIA A100")
    site.box("quick", [gpu], loaded([gpu], 0.001))
    site.stream("capped/cam", fps=20)
    assert site.schedule() == {"capped/cam": "w0"}


@pytest.mark.parametrize(("guaranteed", "evicted"), [(0.5, {"borrower": 1}), (0.01, {})])
def test_a_borrower_gives_up_gpu_memory_only_to_a_guarantee_that_could_use_it(guaranteed, evicted):
    site = Site(0, owner={"guaranteed": guaranteed}, borrower={"guaranteed": 0.5})
    gpu = device("cuda:0", memory_bytes=8 * 10**9)
    wanted = ModelRecord(name="wanted", source="wanted", sha256="1" * 64, options=MODEL.options)
    lacking = ModelReport(identity=wanted.identity, state="failed", reason="out of memory", lacks_memory=True)
    site.put(wanted)
    site.box("w0", [gpu], loaded([gpu], 0.01, memory_bytes=7 * 10**9), lacking)
    site.stream("borrower/cam", fps=1)
    site.put(StreamRecord(name="owner/cam", spec=StreamSpec(model="wanted", fps=1)))
    site.run(5)
    assert paused(site) == evicted


def borrowed_pool(*speeds_fps):
    """The borrower has declared 72% of each worker, in streams of 18%."""
    site = Site(0, owner={"guaranteed": 0.5}, borrower={"guaranteed": 0.5})
    for number, fps in enumerate(speeds_fps):
        site.worker(f"w{number}", 1 / fps)
        for name in (f"borrower/{number}-{each}" for each in range(4)):
            site.stream(name, fps=0.18 * fps)
            site.put(Assignment(name=name, worker=f"w{number}", admitted_fps=0.18 * fps))
    site.run(1)
    return site


@pytest.mark.parametrize(
    ("speeds_fps", "count", "fps", "refused"),
    [((20, 30, 50), 4, 11, 0), ((20, 30, 50), 1, 44, 0), ((100,), 4, 12.4, 0), ((100,), 4, 13, 1)],
    ids=["lent room is in pieces", "one large stream", "nearly all of the guarantee", "more than the guarantee"],
)
def test_a_borrower_keeps_out_no_stream_that_is_within_its_tenants_guarantee(speeds_fps, count, fps, refused):
    site = borrowed_pool(*speeds_fps)
    for number in range(count):
        site.stream(f"owner/{number}", fps=fps)
    site.run(1)
    assert sum(each.refused for each in site.assignments()) == refused


def test_an_owner_has_its_guarantee_where_its_streams_are_and_the_borrower_has_its_own_elsewhere():
    site = borrowed_pool(100, 100)
    site.stream("owner/big", fps=72)
    site.run(1)
    quotas = sorted(site.terms.values(), key=len)
    assert quotas[1]["owner"].guaranteed[COMPUTE] >= 0.8
    assert sum(terms["borrower"].guaranteed[COMPUTE] for terms in quotas) >= 0.8


@pytest.mark.parametrize(("stream", "allowed"), [("owner/a", False), ("borrower/0-0", True)])
def test_to_even_out_a_borrowers_load_its_own_streams_move_and_owners_are_not_crowded_together(stream, allowed):
    site = borrowed_pool(100, 100)
    for name, worker in (("owner/a", "w0"), ("owner/b", "w1")):
        site.stream(name, fps=10)
        site.put(Assignment(name=name, worker=worker, admitted_fps=10))
    site.run(1)
    pool = Pool(site.records, site.membership)
    commitments = Commitments(Tenancy(pool, site.records, site.membership))
    assert commitments.allows_move(pool.placed[stream][1], "w0", "w1") == allowed


@pytest.mark.parametrize("fps", [62, 68], ids=["within their guarantees", "a little beyond"])
def test_an_owner_is_not_admitted_into_guaranteed_room_that_could_not_be_had_elsewhere(fps):
    site = Site(2, **{tenant: {"guaranteed": 0.33} for tenant in "abc"})
    for tenant in "ab":
        site.stream(f"{tenant}/cam", fps=fps)
    site.run(1)
    site.stream("c/cam", fps=58)
    site.run(1)
    assert [each.name for each in site.assignments() if each.refused] == ["c/cam"]
