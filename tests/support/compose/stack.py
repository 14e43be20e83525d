"""A compose project, driven by the commands in docs/guides/deployment.md."""

import json
import shutil

from dualplane.client import blocking
from dualplane.inference.sources import CATALOG
from tests.support.compose.images import IMAGES
from tests.support.compose.tools import WHEELS, program, run
from tests.support.paths import PROJECT


def copy_project(folder):
    """What a clone would have with the uncommitted changes, and wheels for a build without a network."""
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=PROJECT).stdout.split("\0"):
        if (PROJECT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT / name, folder / name)
    shutil.copytree(WHEELS, folder / "docker" / "wheels", dirs_exist_ok=True)
    return folder


class Stack:
    def __init__(self, engine, clone, name, **variables):
        self.engine, self.clone, self.name = engine, clone, name
        self.variables = {variable: str(value) for variable, value in variables.items()}
        self._admin_token = None

    def run(self, *words, **options):
        env = self.engine.env | IMAGES | {"COMPOSE_PROJECT_NAME": self.name} | self.variables
        return run(*words, cwd=self.clone, env=env, **options)

    def compose(self, *words, **options):
        return self.run(program("docker"), "compose", *words, **options)

    def up(self, *words):
        done = self.compose("up", "--wait", "--wait-timeout", 240, *words, check=False)
        assert done.returncode == 0, f"{done.stderr[-2000:]}\n{self.compose('logs', '--tail', 30).stdout}"

    def remove(self):
        self.compose("--profile", "*", "down", "--volumes", "--timeout", 0)

    def cli(self, *words, **options):
        return self.compose("run", "--rm", "cli", *words, **options)

    def token(self, role, tenant):
        return json.loads(self.cli("token", "create", "--role", role, "--tenant", tenant, "--json").stdout)

    def containers(self, *services):
        """As `docker inspect` has them."""
        ids = self.compose("ps", "--all", "--quiet", *services).stdout.split()
        return json.loads(self.engine.docker("inspect", *ids).stdout)

    @property
    def admin_token(self):
        return self._admin_token or self.read_admin_token()

    def read_admin_token(self):
        self._admin_token = self.compose("exec", "gateway", "cat", "/run/secrets/dualplane_admin_token").stdout
        return self._admin_token

    @property
    def url(self):
        scheme = "https" if "DUALPLANE_CERTIFICATES" in self.variables else "http"
        host = self.variables.get("DUALPLANE_DATA_ADDRESS", "127.0.0.1")
        return f"{scheme}://{host}:{self.variables.get('DUALPLANE_PORT', 8470)}"

    def connect(self, token=None):
        """The SDK on the host."""
        certificates = self.variables.get("DUALPLANE_CERTIFICATES")
        return blocking.connect(self.url, token or self.admin_token, tls_ca=certificates and f"{certificates}/ca.pem")

    def python_on(self, network, code, *words):
        """Runs code in a container that is not one of ours, as a tenant's would be."""
        container = ["--rm", "--network", f"{self.name}_{network}", "--entrypoint", "python", "dualplane:cpu"]
        return self.engine.docker("run", *container, "-c", code, *words).stdout


def service_of(container):
    return container["Config"]["Labels"]["com.docker.compose.service"]


def cache_as_the_demo_model(stack, model):
    """The engine's network cannot reach the hub, so the gateway finds a generated model in its cache."""
    cached = f"cache/models/detr-resnet-50.{CATALOG['detr-resnet-50'].edition}.onnx"
    stack.compose("exec", "gateway", "mkdir", "-p", "cache/models")
    stack.compose("cp", model, f"gateway:/var/lib/dualplane/{cached}")
