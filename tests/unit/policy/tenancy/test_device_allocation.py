from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from dualplane.policy.tenancy.device_allocation import DEVICES, Box, DeviceJob, DeviceQuota, allocate, device_quotas
from dualplane.policy.tenancy.guarantees import guaranteed_parts
from dualplane.schemas.site.spec import TenantSpec

KINDS = ("A100", "T4", "L4")
TENANTS = ("a", "b", "c")

by_type = st.dictionaries(st.sampled_from((*KINDS, "gpu")), st.integers(0, 6), max_size=2)
specs = st.one_of(
    st.builds(TenantSpec, guaranteed=st.floats(0, 0.6), weight=st.sampled_from((1, 3)), ceiling=st.floats(0.6, 1)),
    st.builds(TenantSpec, guaranteed=by_type),
    st.builds(TenantSpec, guaranteed=st.floats(0, 0.6), ceiling=by_type),
)
sites = st.fixed_dictionaries(dict.fromkeys(TENANTS, specs))


def box(name, devices, kind="T4", load=0.0, **room):
    return Box(name, kind, {DEVICES: devices, **room}, load)


def job(id, devices=1, *, box=None, allowed="xyz", cores=0, **more):
    return DeviceJob(id, id[0], {DEVICES: devices, "cores": cores}, box=box, allowed=frozenset(allowed), **more)


class History:
    """Carries out plans, and judges each by sums of its own."""

    def __init__(self, boxes, tenants):
        self.boxes = {each.name: each for each in boxes}
        whole = sum((Counter({each.kind: each.room[DEVICES]}) for each in boxes), Counter())
        self.quotas = device_quotas(tenants, whole, whole)
        self.jobs = {}

    def on(self, name):
        return [each for each in self.jobs.values() if each.box == name]

    def held(self, tenant, kinds, *, leaving=True):
        there = (each for name, box in self.boxes.items() if box.kind in kinds for each in self.on(name))
        return sum(each.devices for each in there if each.tenant == tenant and (leaving or not each.leaving))

    def fits(self, name, jobs):
        return all(sum(each.needs[what] for each in jobs) <= most for what, most in self.boxes[name].room.items())

    def admissible(self, waiting):
        ceilings = self.quotas[waiting.tenant].ceilings.items()
        full = [kinds for kinds, most in ceilings if self.held(waiting.tenant, kinds) + waiting.devices > most]
        return [
            box for box in self.boxes.values() if box.name in waiting.allowed and box.kind not in set().union(*full)
        ]

    def guarantee(self, tenant, kind):
        return self.quotas[tenant].guaranteed[kind]

    def step(self):
        plan = allocate(self.boxes.values(), self.jobs.values(), self.quotas)
        assert sorted([*plan.starts, *plan.reclaims, *plan.waits]) == sorted(each.id for each in self.on(None))
        victims = [victim for reclaim in plan.reclaims.values() for victim in reclaim.victims]
        assert len({victim.id for victim in victims}) == len(victims)
        for victim in victims:
            kind = self.boxes[victim.box].kind
            assert self.held(victim.tenant, [kind], leaving=False) > self.guarantee(victim.tenant, kind)
        for id, reclaim in plan.reclaims.items():
            owner, kind = self.jobs[id], self.boxes[reclaim.box].kind
            assert owner.devices <= self.guarantee(owner.tenant, kind)
        self.jobs |= {victim.id: victim._replace(leaving=True) for victim in victims}
        for id, boxes in plan.starts.items():
            assert set(boxes) <= self.jobs[id].allowed
            self.jobs[id] = self.jobs[id]._replace(box=next(iter(boxes)))
        assert all(self.fits(name, self.on(name)) for name in self.boxes), "a device is promised twice"
        for tenant, quota in self.quotas.items():
            assert all(self.held(tenant, kinds) <= most for kinds, most in quota.ceilings.items())
        return bool(plan.starts or plan.reclaims)

    def settle(self):
        for _ in range(50):
            self.jobs = {id: each for id, each in self.jobs.items() if not each.leaving}
            if not self.step():
                return
        raise AssertionError("it never settles")

    def check_at_rest(self):
        for waiting in self.on(None):
            for box in self.admissible(waiting):
                assert not self.fits(box.name, [*self.on(box.name), waiting]), "a device idles while work waits"
                if self.held(waiting.tenant, [box.kind]) + waiting.devices <= self.guarantee(waiting.tenant, box.kind):
                    kept = [each for each in self.on(box.name) if not self.borrows(each, box.kind)]
                    assert not self.fits(box.name, [*kept, waiting]), "a guarantee is broken while a borrower runs"

    def borrows(self, running, kind):
        """A tenant's guarantee goes to its jobs by priority, and then by age."""
        left = self.guarantee(running.tenant, kind)
        peers = (each for name, box in self.boxes.items() if box.kind == kind for each in self.on(name))
        for each in sorted(peers, key=lambda each: (-each.priority, each.created_s)):
            if each.id == running.id:
                return each.devices > left
            if each.tenant == running.tenant and each.devices <= left:
                left -= each.devices
        raise AssertionError("it is not running")


@settings(max_examples=60)
@given(sites, st.randoms(use_true_random=True))
def test_no_device_is_promised_twice_no_guarantee_is_broken_and_nothing_idles(tenants, chance):
    boxes = [box(name, chance.choice((1, 2, 4, 8)), chance.choice(KINDS[:2]), cores=16) for name in "wxyz"]
    history = History(boxes, tenants)
    for number in range(40):
        new = job(
            f"{chance.choice(TENANTS[: 1 + number // 10])}{number}",
            chance.choice((1, 1, 1, 2, 4)),
            allowed=chance.sample("wxyz", chance.choice((1, 4, 4))),
            cores=chance.choice((0, 2, 8)),
            priority=chance.choice((0, 0, 1)),
            created_s=number,
            protected=chance.random() < 0.2,
        )
        history.jobs[new.id] = new
        if chance.random() < 0.25:
            del history.jobs[chance.choice(sorted(history.jobs))]
        history.step()
        if chance.random() < 0.3:
            history.settle()
            history.check_at_rest()


@given(sites, st.dictionaries(st.sampled_from(KINDS), st.tuples(st.integers(1, 5), st.integers(0, 3))))
def test_rounding_promises_no_device_twice_and_costs_a_tenant_less_than_one(tenants, counts):
    whole, pool = {kind: each[0] for kind, each in counts.items()}, {kind: sum(each) for kind, each in counts.items()}
    quotas, parts = device_quotas(tenants, whole, pool), guaranteed_parts(tenants, pool)
    assert all(sum(quota.guaranteed[kind] for quota in quotas.values()) <= count for kind, count in whole.items())
    for name, quota in quotas.items():
        exact = {kind: parts[name][kind] * count for kind, count in whole.items()}
        assert -1e-5 < sum(exact.values()) - sum(quota.guaranteed.values()) < 1
        assert all(abs(exact[kind] - quota.guaranteed[kind]) < 1 for kind in whole)


def test_a_guarantee_by_type_spans_the_workers_gpus_too():
    quotas = device_quotas({"a": TenantSpec(guaranteed={"A100": 4})}, {"NVIDIA-A100": 6}, {"NVIDIA-A100": 6, "A100": 2})
    assert quotas["a"].guaranteed == {"NVIDIA-A100": 3}


def test_a_ceiling_in_gpus_may_all_be_of_one_kind_but_not_of_an_unnamed_one():
    whole = {"T4": 4, "L4": 4}
    quotas = device_quotas({"a": TenantSpec(ceiling={"gpu": 3}), "b": TenantSpec(ceiling={"T4": 2})}, whole, whole)
    plan = allocate([box("x", 4, "T4"), box("y", 4, "L4")], [job("a1", 3, allowed="x"), job("b1", allowed="y")], quotas)
    assert (set(plan.starts), plan.waits) == ({"a1"}, {"b1": "b would pass its ceiling of 0"})


def test_idle_devices_are_lent_by_weight():
    jobs = [job(f"{tenant}{number}", created_s=number) for tenant in "ab" for number in range(10)]
    plan = allocate([box("x", 10)], jobs, {"a": DeviceQuota({"T4": 2}, weight=3), "b": DeviceQuota()})
    assert Counter(id[0] for id in plan.starts) == {"a": 8, "b": 2}


def test_who_has_borrowed_most_gives_back_its_youngest_and_no_more_than_is_needed():
    running = [job(id, box="x", created_s=number) for number, id in enumerate(("b1", "b2", "b3", "c1"))]
    plan = allocate([box("x", 4)], [*running, job("a1")], {"a": DeviceQuota({"T4": 1})})
    assert [victim.id for victim in plan.reclaims["a1"].victims] == ["b3"]


def test_an_owner_waits_for_a_leaving_job_and_nobody_takes_the_rest_of_its_room():
    plan = allocate(
        [box("x", 2)], [job("b1", box="x", leaving=True), job("b2"), job("a1", 2)], {"a": DeviceQuota({"T4": 2})}
    )
    assert (plan.reclaims["a1"].victims, plan.starts) == ([], {})


def test_the_clusters_own_job_evicts_a_borrower_but_never_an_owner():
    own = [job(id)._replace(tenant=None) for id in ("worker-1", "worker-2")]
    plan = allocate([box("x", 2)], [job("a1", box="x"), job("b1", box="x"), *own], {"a": DeviceQuota({"T4": 1})})
    assert [victim.id for victim in plan.reclaims["worker-1"].victims] == ["b1"]
    assert list(plan.waits) == ["worker-2"]


def test_the_least_loaded_box_comes_first():
    plan = allocate([box("x", 4, load=0.6), box("y", 4), box("z", 8)], [job("a0", 6, box="z"), job("a1")], {})
    assert list(plan.starts["a1"].items()) == [("y", 0.25), ("x", 0.85), ("z", 0.875)]
