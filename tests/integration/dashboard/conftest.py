from tests.integration.cluster.conftest import cluster, folder, http, local  # noqa: F401
