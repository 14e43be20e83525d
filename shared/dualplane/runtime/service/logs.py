"""A process's log, on standard error."""

import json
import logging
from datetime import UTC, datetime

TEXT = logging.Formatter("%(asctime)s %(levelname)s %(message)s")

# They repeat what we report ourselves, with tracebacks, and at debug level they print credentials.
_SILENCED = ("aiormq", "httpcore", "httpx", "nats", "websockets")
_FIELDS = ("stream", "worker", "model", "tenant")
"""What a call may pass as `extra`, for a log store to search by."""


class JsonLines(logging.Formatter):
    """Formats each log record as one line of JSON."""

    def __init__(self, service: str, name: str) -> None:
        super().__init__()
        self._origin = {"service": service, "name": name}

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            **self._origin,
            "message": record.getMessage(),
            **{field: getattr(record, field) for field in _FIELDS if hasattr(record, field)},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, ensure_ascii=False)


def configure_logging(level: str, formatter: logging.Formatter) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("dualplane").setLevel(level.upper())
    for name in _SILENCED:
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
