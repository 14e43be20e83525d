from dualplane.history.site import retentions, site_streams, tenant_deletions
from dualplane.policy.cluster.records import Records
from dualplane.schemas.records.cluster import HistoryRecord, ModelRecord, SiteRecord, StreamRecord, TenantRecord
from dualplane.schemas.site.spec import Retention, StreamSpec, TenantSpec


def test_an_empty_store_ends_no_stream_and_shortens_no_retention():
    records = Records()
    assert (site_streams(records), retentions(records), tenant_deletions(records)) == (None, {}, {})


def test_an_applied_site_gives_its_streams_and_retentions():
    records, spec, long = Records(), StreamSpec(model="m"), Retention(events="400d")
    records.assume(SiteRecord(timezone="Europe/Berlin"))
    records.assume(TenantRecord(name="shop", spec=TenantSpec(history=long)))
    records.note(ModelRecord, "m", None, 1)
    for name in ("shop/door", "shop/~job:1"):
        records.assume(StreamRecord(name=name, spec=spec))
    records.note(StreamRecord, "shop/gone", None, 1)
    assert site_streams(records) == ({"shop/door": spec}, {"shop/gone"}, "Europe/Berlin")
    assert retentions(records) == {"default": Retention(), "shop": long}


def test_a_tenants_last_deletion_counts_but_the_default_tenant_outlives_its_record():
    records = Records()
    records.assume(HistoryRecord(deletions={"shop": 3, "yard": 4}))
    records.assume(TenantRecord(name="yard"))
    for name in ("default", "shop"):
        records.note(TenantRecord, name, None, 9)
    assert tenant_deletions(records) == {"shop": 9, "yard": 4}
