"""A process's log, on standard error."""

import logging

# They repeat what we report ourselves, with tracebacks, and at debug level they print credentials.
_SILENCED = ("aio_pika", "aiormq", "httpcore", "httpx", "nats", "websockets")


def configure_logging(level: str, line_format: str = "%(asctime)s %(levelname)s %(message)s") -> None:
    logging.basicConfig(level=logging.WARNING, format=line_format, force=True)
    logging.getLogger("dualplane").setLevel(level.upper())
    for name in _SILENCED:
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
