"""Local substitutes for the published images, which the tests do not pull. Each has what compose.yaml relies on."""

import re
import shutil
import subprocess
from pathlib import Path

from tests.support.compose.tools import DEBIAN, PROGRAMS, program, run

IMAGES = {
    "DUALPLANE_BASE_IMAGE": "stand-in/python",
    "DUALPLANE_NATS_IMAGE": "stand-in/nats",
    "DUALPLANE_RABBITMQ_IMAGE": "stand-in/rabbitmq",
    "DUALPLANE_POSTGRES_IMAGE": "stand-in/postgres",
    "DUALPLANE_PROMETHEUS_IMAGE": "stand-in/prometheus",
}
_SYSTEM_PATH = "/usr/local/bin:/usr/sbin:/usr/bin"
_START_POSTGRES = """#!/bin/sh -e
if [ ! -s "$PGDATA/PG_VERSION" ]; then
    initdb --username="$POSTGRES_USER" --pwfile="$POSTGRES_PASSWORD_FILE" --encoding=UTF8 --no-sync
    echo "host all all all scram-sha-256" >>"$PGDATA/pg_hba.conf"
    echo "CREATE DATABASE $POSTGRES_DB" | postgres --single postgres
fi
exec postgres -c listen_addresses='*'
"""


def import_base_images(engine):
    """Those that every stack needs."""
    _python(engine)
    _nats(engine)
    _rabbitmq(engine)


def _python(engine):
    files = _debian_with(engine, "python")
    (files / "usr/local/bin/python").symlink_to("/usr/bin/python3")
    _import(engine, files, f"ENV PATH={_SYSTEM_PATH}")


def _nats(engine):
    files = _debian_with(engine, "nats", "nats-server")
    (files / "usr/local/bin/wget").symlink_to("/bin/busybox")
    _import(engine, files)


def import_prometheus(engine):
    files = _debian_with(engine, "prometheus", "prometheus")
    (files / "usr/local/bin/wget").symlink_to("/bin/busybox")
    _open_folder(files / "prometheus")
    _import(engine, files, 'ENTRYPOINT ["prometheus"]', "USER nobody", "WORKDIR /prometheus")


def import_postgres(engine):
    files, programs = _debian_with(engine, "postgres"), max(Path("/usr/lib/postgresql").glob("*/bin"))
    needed = run("ldd", *(programs / name for name in ("postgres", "initdb", "pg_isready"))).stdout
    for library in set(re.findall(r"=> (/\S+)", needed)):
        shutil.copy(library, files / library.lstrip("/"))
    for folder in (programs.parent, Path("/usr/share/postgresql")):
        leaving_out = shutil.ignore_patterns("bitcode", "man")
        shutil.copytree(folder, files / folder.relative_to("/"), symlinks=True, ignore=leaving_out)
    with (files / "etc/passwd").open("a") as users:
        users.write("postgres:x:999:999::/var/lib/postgresql:/bin/sh\n")
    (files / "var/lib/postgresql/data").mkdir(parents=True)
    shutil.chown(files / "var/lib/postgresql/data", 999, 999)
    (files / "usr/local/bin/start").write_text(_START_POSTGRES)
    (files / "usr/local/bin/start").chmod(0o755)
    _import(engine, files, f"ENV PATH={programs}:{_SYSTEM_PATH} LANG=C.UTF-8", 'CMD ["start"]')


def _rabbitmq(engine):
    files = _debian_with(engine, "rabbitmq")
    lib = files / "opt/conda/lib"
    shutil.copytree(PROGRAMS / "lib", lib, symlinks=True, ignore=shutil.ignore_patterns("perl5", "src", "*.a"))
    defaults = lib / "rabbitmq/sbin/rabbitmq-defaults"
    defaults.write_text(re.sub(r"(?m)^SYS_PREFIX=.*", "SYS_PREFIX=", defaults.read_text()))
    _open_folder(files / "var/lib/rabbitmq")
    # As the published image has it, so that the tests show that it is kept out.
    (files / "etc/rabbitmq/conf.d").mkdir(parents=True)
    (files / "etc/rabbitmq/conf.d/10-defaults.conf").write_text("loopback_users.guest = false\n")
    path = f"/opt/conda/lib/rabbitmq/sbin:/opt/conda/lib/erlang/bin:{_SYSTEM_PATH}"
    environment = f"ENV PATH={path} ERL_ROOTDIR=/opt/conda/lib/erlang HOME=/var/lib/rabbitmq LANG=C.UTF-8"
    _import(engine, files, environment, 'CMD ["rabbitmq-server"]')


def _debian_with(engine, name, *programs):
    files = engine.folder / "stand-ins" / name
    files.parent.mkdir(exist_ok=True)
    run("cp", "--archive", DEBIAN, files)
    for each in programs:
        shutil.copy(program(each), files / "usr/local/bin")
    return files


def _open_folder(path):
    path.mkdir(parents=True)
    path.chmod(0o1777)


def _import(engine, files, *changes):
    words = [program("docker"), "import", *(f"--change={change}" for change in changes), "-", f"stand-in/{files.name}"]
    with subprocess.Popen(["tar", "-c", "-C", files, "."], stdout=subprocess.PIPE) as tar:
        subprocess.run(words, stdin=tar.stdout, stdout=subprocess.DEVNULL, env=engine.env, check=True, timeout=300)
    assert tar.returncode == 0
    shutil.rmtree(files)
