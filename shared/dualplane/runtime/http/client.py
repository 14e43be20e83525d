"""How we keep connections to HTTP servers that are not ours."""

import httpx

CONNECTION_LIMITS = httpx.Limits(max_connections=100, max_keepalive_connections=20, keepalive_expiry=1.0)
"""A request fails if it crosses the server's closing of an idle connection. RabbitMQ 4, Node.js and Apache close one
after 5 s, which is just how long httpx would reuse it, and gunicorn after 2 s."""
