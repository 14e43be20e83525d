import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dualplane.inference import sources
from dualplane.inference.sources import fetch_model, is_local, sha256_of
from dualplane.schemas.errors import InvalidInput, NotFound, Unavailable
from dualplane.vision.errors import ModelError
from tests.support.samples.models import split_weights, write_classifier

FETCH = """
import json, sys
from dualplane.schemas.errors import DualplaneError
from dualplane.inference.sources import fetch_model, sha256_of
steps = []
try:
    path = fetch_model(sys.argv[1], progress=lambda *step: steps.append(step))
    print(json.dumps({"sha256": sha256_of(path), "steps": steps}))
except DualplaneError as error:
    print(json.dumps({"error": f"{type(error).__name__}: {error}"}))
"""


def fetch_from(port, source, home):
    """In a new process, because the hub's client reads its settings at import."""
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HOME": str(home), "PATH": os.environ["PATH"]}
    done = subprocess.run([sys.executable, "-c", FETCH, source], env=env, capture_output=True, text=True)
    assert done.stderr == ""
    return json.loads(done.stdout)


@pytest.fixture
def hub(tmp_path):
    model = write_classifier(tmp_path / "served.onnx").read_bytes()
    split = split_weights(tmp_path / "served.onnx", tmp_path / "split" / "split.onnx", location="data/weights")
    files = {"model.onnx": model, "split.onnx": split.read_bytes()}
    files["data/weights"] = (split.parent / "data/weights").read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.body = found = files.get(self.path.removeprefix("/acme/colours/resolve/main/onnx/"), b"")
            self.send_response(200 if found else 404)
            if not found:
                self.send_header("X-Error-Code", "EntryNotFound" if "/colours/" in self.path else "RepoNotFound")
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("X-HF-Warning", "please log in")
            self.send_header("ETag", hashlib.sha256(found).hexdigest())
            self.send_header("Content-Length", str(len(found)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server.server_port, model
        server.shutdown()


def test_a_hub_file_is_downloaded_quietly_with_progress(hub, tmp_path):
    port, model = hub
    answer = fetch_from(port, "hf:acme/colours/onnx/model.onnx", tmp_path)
    assert answer["sha256"] == hashlib.sha256(model).hexdigest()
    assert answer["steps"][-1] == ["Downloading acme/colours/onnx/model.onnx", len(model), len(model)]


def test_a_hub_file_brings_its_external_data(hub, tmp_path):
    port, whole = hub
    assert fetch_from(port, "hf:acme/colours/onnx/split.onnx", tmp_path)["sha256"] == hashlib.sha256(whole).hexdigest()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf:acme/colours/other.onnx", "NotFound: acme/colours on the hub has no file other.onnx"),
        ("hf:acme/nothing/model.onnx", "NotFound: the hub does not offer acme/nothing/model.onnx"),
    ],
)
def test_what_the_hub_lacks_is_not_found(hub, tmp_path, source, message):
    assert fetch_from(hub[0], source, tmp_path)["error"].startswith(message)


def test_an_unreachable_hub_is_one_line(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        error = fetch_from(closed.getsockname()[1], "resnet-18", tmp_path)["error"]
    assert error.startswith("Unavailable: cannot download")
    assert "\n" not in error


def test_a_local_file_is_found_from_the_base(tmp_path):
    path = write_classifier(tmp_path / "models" / "m.onnx")
    assert fetch_model("./models/m.onnx", tmp_path) == fetch_model(str(path)) == path
    assert sha256_of(path) == hashlib.sha256(path.read_bytes()).hexdigest()


def test_only_paths_are_local():
    assert all(map(is_local, ["m.onnx", "./m", "/models/m.ONNX", "best.pt"]))
    assert not any(map(is_local, ["resnet-18", "resnet18", "yolo-v3.1", "hf:a/b/m.onnx"]))


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("resnet18", NotFound, "did you mean 'resnet-18'"),
        ("absent.onnx", NotFound, "no model file"),
        ("./", InvalidInput, "is a folder"),
        ("https://models.example/m.onnx", InvalidInput, "cannot be a URL"),
        ("hf:acme/colours", InvalidInput, "write hf:OWNER/REPO/FILE.onnx"),
        ("hf:acme/colours/../m.onnx", InvalidInput, "write hf:OWNER/REPO/FILE.onnx"),
    ],
)
def test_a_wrong_source_names_the_fix(tmp_path, source, error, message):
    with pytest.raises(error, match=message):
        fetch_model(source, tmp_path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not an ONNX model"),
        (b"PK\3\4", "not an ONNX model"),
        (b"version https://git-lfs", "git lfs pull"),
    ],
)
def test_other_files_are_refused(tmp_path, data, message):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(ModelError, match=message):
        fetch_model("m.onnx", tmp_path)


def test_rivals_build_a_catalog_model_once(tmp_path, monkeypatch):
    builds = []
    monkeypatch.setenv("DUALPLANE_CACHE", str(tmp_path))
    monkeypatch.setattr(sources, "_build", lambda name, progress: builds.append(name) or bytes(1_000_000))
    with ThreadPoolExecutor(4) as pool:
        sizes = list(pool.map(lambda _: fetch_model("resnet-18").stat().st_size, range(8)))
    assert (builds, sizes) == (["resnet-18"], [1_000_000] * 8)


def test_an_unusable_cache_names_the_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DUALPLANE_CACHE", str(tmp_path / "file"))
    with pytest.raises(Unavailable, match="DUALPLANE_CACHE"):
        fetch_model("resnet-18")


def test_the_light_modules_need_only_the_base_install():
    script = (
        "import sys, dualplane.inference.sources, dualplane.vision.labels, dualplane.media.files.reader;"
        "heavy = {'av', 'cv2', 'PIL', 'onnx', 'onnxruntime', 'huggingface_hub', 'filelock'};"
        "print(*heavy & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""
