"""Makes something happen in a stack, and follows it to a webhook on the host and into the history."""

import base64
import http.server
import json
import socketserver
import ssl
import time

import httpx

from tests.support.compose.engine import DATA_ADDRESS
from tests.support.samples.models import square_jpeg
from tests.support.waiting import until

STREAM = "shop/counted"
_SPEC = {
    "model": "squares",
    "delivery": "lossless",
    "zones": {"right": {"points": [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]}},
    "lines": {"middle": {"points": [[0.5, 1], [0.5, 0]]}},
}


def ask(stack, method, url, *, token=True, **options):
    certificates = stack.variables.get("DUALPLANE_CERTIFICATES")
    trust = ssl.create_default_context(cafile=certificates and f"{certificates}/ca.pem")
    headers = {"Authorization": f"Bearer {stack.admin_token}"} if token else {}
    return httpx.request(method, url, headers=headers, verify=trust, trust_env=False, timeout=60, **options)


def walk_in(stack, **site):
    """One object crosses the line into the zone. `site` is more for the site file."""
    ask(stack, "PUT", f"{stack.url}/v1/site", json={"streams": {STREAM: _SPEC}, **site}).raise_for_status()
    with stack.connect() as cluster, cluster.publish(STREAM) as stream:
        start = time.time()
        for step in range(12):
            stream.send(square_jpeg(8 * step, 40), captured_at=start + step / 5)


def stored_crossings(stack):
    """None while the history does not answer."""
    reply = ask(stack, "GET", f"{stack.url}/v1/events", params={"stream": STREAM, "type": "cross"})
    return len(reply.json()["events"]) if reply.is_success else None


def check_alarm_has_its_picture(stack):
    """The webhook refuses the alarm until it has the JPEG, so nothing depends on the history's speed."""
    alarms = []

    class Webhook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            alarms.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(204 if "picture_jpeg" in alarms[-1] else 503)
            self.end_headers()

    with socketserver.TCPServer((DATA_ADDRESS, 0), Webhook) as server:
        server.timeout = 1
        url = f"http://{DATA_ADDRESS}:{server.server_address[1]}"
        walk_in(stack, outputs={"shop/guard": {"url": url, "lines": ["middle"], "picture": "inline"}})
        until(lambda: server.handle_request() or (alarms and "picture_jpeg" in alarms[-1]))
    picture = ask(stack, "GET", alarms[-1]["picture_url"], token=False).raise_for_status().content
    assert base64.b64decode(alarms[-1]["picture_jpeg"]) == picture
    assert picture.startswith(b"\xff\xd8")
