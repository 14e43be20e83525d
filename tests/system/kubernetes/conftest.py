import pytest

from dualplane.schemas.records.cluster import TenantRecord
from dualplane.schemas.site.spec import TenantSpec
from tests.support.kube import objects
from tests.support.kube.installation import base_manifests, installation

# Each test has a product of its own, and so a pool of its own.
TENANTS = {
    "burst": TenantSpec(ceiling={"T4": 34}),
    "owner": TenantSpec(guaranteed={"A100": 2, "L4": 2, "V100": 1}),
    "borrower": TenantSpec(),
    "capped": TenantSpec(ceiling={"V100": 2}),
}
NODES = {"T4": (8,) * 8, "A100": (2, 2), "L4": (3,), "V100": (3,), "A10": (4, 4), "H100": (1,)}


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with installation(tmp_path_factory.mktemp("kubernetes")) as site:
        site.management.put(TenantRecord(name=name, spec=spec) for name, spec in TENANTS.items())
        for tenant in (*TENANTS, "newcomer"):
            site.plane.create(objects.namespace(tenant, tenant=tenant))
        site.plane.create(objects.namespace("house", exempt="true"))
        for product, sizes in NODES.items():
            for number, gpus in enumerate(sizes):
                site.plane.create(objects.node(f"{product.lower()}-{number}", product, gpus, cores=8 * gpus))
        site.install(base_manifests())
        yield site


@pytest.fixture
def site(cluster):
    yield cluster
    cluster.management.workers = []
    for tenant in TENANTS:
        cluster.remove(tenant)
