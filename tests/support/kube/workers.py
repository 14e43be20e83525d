"""The records and heartbeats of a worker that carries one stream, at a chosen load."""

from dualplane.schemas.control.heartbeat import DeviceReport, Heartbeat, ModelReport, StreamReport
from dualplane.schemas.records.base import Record
from dualplane.schemas.records.cluster import Assignment, ModelRecord, StreamRecord
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.site.spec import StreamSpec

CORES = 4

_MODEL = ModelRecord(name="model", source="model.onnx", sha256="0" * 64, options=ModelOptions())
_SERVICE_S = 0.01


def worker_records(name: str) -> list[Record]:
    stream = StreamRecord(name=f"default/{name}", spec=StreamSpec(model=_MODEL.name, delivery="lossless"))
    return [_MODEL, stream, Assignment(name=stream.name, worker=name)]


def worker_beat(name: str, host: str, load: float) -> Heartbeat:
    return Heartbeat(
        role="worker",
        name=name,
        host=host,
        pid=1,
        devices=[DeviceReport(id="cpu", name="cpu", slots=CORES)],
        models=[ModelReport(identity=_MODEL.identity, state="ready", service_s=_SERVICE_S)],
        streams=[StreamReport(stream=f"default/{name}", epoch=1, state="running", fps=load * CORES / _SERVICE_S)],
    )
