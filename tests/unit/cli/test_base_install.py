"""Without an extra, the command still gives its help, and reads the images that it publishes."""

import subprocess
import sys

from tests.support.samples.models import jpeg

ONLY_IN_EXTRAS = (
    "aiomqtt av cryptography cv2 docker fastapi filelock huggingface_hub lightkube matplotlib nats onnx onnxruntime "
    "PIL platformdirs prometheus_client pynvml safetensors uvicorn uvloop websockets"
)


def run_without_extras(code, *words):
    blocking = f"import sys; sys.modules.update(dict.fromkeys({ONLY_IN_EXTRAS.split()}))"
    command = [sys.executable, "-c", f"{blocking}\n{code}", *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def test_the_help_imports_every_command_and_needs_no_extra():
    done = run_without_extras("from dualplane.cli.main import main; main()", "--help")
    assert (done.returncode, done.stderr) == (0, "")
    assert "publish" in done.stdout


def test_the_settings_help_needs_no_extra():
    done = run_without_extras("from dualplane.cli.main import main; main()", "serve", "--help")
    assert (done.returncode, done.stderr) == (0, "")
    assert "--nats-url" in done.stdout


def test_the_sdk_has_all_its_public_names_after_one_import():
    done = run_without_extras("import dualplane.client as sdk; print(set(sdk.__all__) - set(vars(sdk)))")
    assert (done.stdout, done.stderr) == ("set()\n", "")


def test_images_are_read_with_no_extra(tmp_path):
    (tmp_path / "one.jpg").write_bytes(jpeg())
    code = (
        "from pathlib import Path; from dualplane.media.files.reader import read_frames\n"
        "print(*(frame.name for frame in read_frames(Path(sys.argv[1]))))"
    )
    done = run_without_extras(code, str(tmp_path))
    assert (done.stdout, done.stderr) == ("one.jpg\n", "")
