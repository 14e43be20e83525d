"""Requests to the gateway's API and to the services' metrics, for tests that speak HTTP themselves."""

import httpx
from prometheus_client.parser import text_string_to_metric_families


async def create(http, role, tenant=None, by=None, **fields):
    reply = await http.post("/v1/tokens", json={"role": role, "tenant": tenant, **fields}, headers=by)
    assert reply.status_code == 201, reply.text
    return reply.json()


def bearer(created):
    return {"Authorization": f"Bearer {created['token']}"}


async def get(service, path):
    async with httpx.AsyncClient(trust_env=False) as client:
        return await client.get(service.metrics_url.replace("/metrics", path))


async def samples(services):
    texts = [(await get(service, "/metrics")).text for service in services]
    return [sample for text in texts for family in text_string_to_metric_families(text) for sample in family.samples]
