"""In place of a container engine: a host is a network namespace, an image a layer over /etc and /opt."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.support import eventually

ROOT = Path(__file__).parents[2]
_LAYERED = ("etc", "opt")
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_ENGINE = """
import sys, time, numpy as np
from kvrouterd_client import Client, page_hashes
action, *address = sys.argv[1:]
pages = np.random.default_rng(0).integers(0, 255, (8, 1 << 16), np.uint8)
kv, hashes = pages if action == "store" else np.zeros_like(pages), page_hashes(range(8), 1)
with Client(*address) as client:
    cache = client.register(model="deployed", page_tokens=1, layers=[kv])
    deadline_s = time.monotonic() + 30
    while action == "load" and cache.lookup(hashes).pages < 8 and time.monotonic() < deadline_s:
        time.sleep(0.1)
    result = getattr(cache, action)(hashes, range(8)).result()
assert result.pages == 8 and (kv == pages).all(), result
"""

_SERVER = """
import json, sys, numpy as np
from aiohttp import web
from kvrouterd_client import Client, HashRecipe, page_hashes
import zmq
events = json.loads(sys.argv[sys.argv.index("--kv-events-config") + 1])
(publisher := zmq.Context().socket(zmq.PUB)).connect(events["endpoint"])
recipe = HashRecipe(engine="kvrouterd", page_tokens=1, test_hash=page_hashes(range(2), 1)[1])
client = Client()
client.report_engine(model="deployed", recipe=recipe, events_endpoint=events["endpoint"])
cache = client.register(model="deployed", page_tokens=1, layers=[np.zeros((128, 1 << 16), np.uint8)])
async def answer(request):
    if request.can_read_body and isinstance(probe := (await request.json())["prompt"], list):
        await cache.store(page_hashes(probe, 1), range(len(probe)))
    return web.json_response({"data": [{"id": "deployed"}], "tokens": list(range(8))})
(app := web.Application()).router.add_route("*", "/{path:.*}", answer)
web.run_app(app, port=8000)
"""


def engine_server(*vllm_arguments):
    """A command that answers as a vLLM server would, for which every prompt is the eight known pages."""
    return ["/opt/kvrouterd/bin/python", "-c", _SERVER, *vllm_arguments]


def engine(action, *address):
    """A command that stores eight known pages, or loads and checks them."""
    return ["/opt/kvrouterd/bin/python", "-c", _ENGINE, action, *address]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=800, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def _layers(lower, upper):
    for name in _LAYERED:
        for folder in (upper / name, upper / f"{name}.work"):
            folder.mkdir(parents=True, exist_ok=True)
        below = f"{lower / name}:/{name}" if lower else f"/{name}"
        options = f"lowerdir={below},upperdir={upper / name},workdir={upper / name}.work"
        yield f"mount -t overlay layer -o {options} /{name}"


class Image:
    """Follows the Dockerfile for its default target, on this machine in place of the base images."""

    def __init__(self, folder):
        self.layer, self.environment, self.settings = folder, {"PATH": _SYSTEM_PATH}, {}
        stages = {}
        for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
            word, _, rest = line.partition(" ")
            if word == "FROM":
                parent, _, name = rest.split()
                stages[name] = steps = list(stages.get(parent, ()))
            elif stages and word.isupper():
                steps.append((word, rest))
        for word, rest in stages["build"] + steps:
            self._follow(word, rest)
        shutil.rmtree(folder / "opt/source")

    def _follow(self, word, rest):
        if word == "RUN":
            # All that it keeps of this environment is the way to the package registries.
            kept = {
                name: value
                for name, value in os.environ.items()
                if re.search("^PIP_|PROXY|CERT|_CA_|^HOME$", name.upper())
            }
            script = "; ".join(
                ["set -e", *_layers(None, self.layer), f"cd {self.settings['WORKDIR']}", "umask 022", rest]
            )
            path = f"{_SYSTEM_PATH}:{Path(shutil.which('micromamba')).parent}"
            run("unshare", "--mount", "sh", "-c", script, env=kept | {"PATH": path})
        elif word == "COPY" and rest.startswith("--from"):
            _, source, target = rest.split()
            assert source == target and (self.layer / source[1:]).is_dir()
        elif word == "COPY":
            *sources, target = rest.split()
            folder = self.layer / self.settings["WORKDIR"][1:] / target
            folder.mkdir(parents=True, exist_ok=True)
            for source in sources:
                assert f"!{source}" in (ROOT / ".dockerignore").read_text().split()
                run("cp", "-r", f"{ROOT / source}/." if (ROOT / source).is_dir() else ROOT / source, folder)
        elif word == "WORKDIR":
            self.settings[word] = rest
            (self.layer / rest[1:]).mkdir(parents=True, exist_ok=True)
        elif word == "ENV":
            for name, value in (each.split("=") for each in rest.split()):
                self.environment[name] = value.replace("$PATH", _SYSTEM_PATH)
        else:
            self.settings[word] = rest

    @property
    def entrypoint(self):
        return json.loads(self.settings["ENTRYPOINT"])


class Network(ExitStack):
    """A bridge with no way out."""

    def __init__(self, image, folder):
        super().__init__()
        self.image, self.folder, self.hosts, self.logs = image, folder, [], []
        self._switch = self.hold_namespaces()
        run(*self._switch.enter, "sh", "-ec", "ip link add name switch type bridge; ip link set switch up")

    def hold_namespaces(self):
        pipe = subprocess.PIPE
        holder = self.enter_context(
            subprocess.Popen(
                ["unshare", "--net", "--mount", "--uts", "sh", "-c", "hostname host$$; echo; exec cat"],
                stdin=pipe,
                stdout=pipe,
            )
        )
        assert holder.stdout.readline()
        holder.enter = ["nsenter", f"--target={holder.pid}", "--net", "--mount", "--uts"]
        return holder

    def host(self, *names):
        holder, number = self.hold_namespaces(), len(self.hosts) + 1
        host = Host(self, holder.enter, f"198.18.0.{number}", names)
        run(
            *self._switch.enter,
            "ip",
            "link",
            "add",
            "name",
            f"port{number}",
            "master",
            "switch",
            "up",
            "type",
            "veth",
            "peer",
            "name",
            "eth0",
            "netns",
            holder.pid,
        )
        run(
            *holder.enter,
            "sh",
            "-ec",
            f"ip address add {host.ip}/24 dev eth0; ip link set eth0 up; ip link set lo up",
        )
        self.hosts.append(host)
        return host

    def scratch(self):
        return Path(tempfile.mkdtemp(dir=self.folder))


class Host:
    def __init__(self, network, enter, ip, names):
        self.network, self.enter, self.ip, self.names = network, enter, ip, names

    def tmpfs(self, options):
        folder = self.network.scratch()
        run(*self.enter, "mount", "-t", "tmpfs", "-o", options, "volume", folder)
        return folder


class Container:
    """Has a read-only root, no capabilities unless it is root, and a /dev/shm of 64 MiB."""

    def __init__(self, host, environment=(), mounts=(), user=None):
        self.host, self._mounts, image = host, dict(mounts), host.network.image
        self._environment = image.environment | dict(environment)
        self._user = (user or image.settings["USER"]).split(":")

    def command(self, arguments):
        network = self.host.network
        hosts = network.scratch() / "hosts"
        hosts.write_text(
            "127.0.0.1 localhost\n"
            + "".join(f"{each.ip} {name}\n" for each in network.hosts for name in each.names)
        )
        hosts.chmod(0o644)
        script = [
            "set -e",
            "umask 022",
            *_layers(network.image.layer, hosts.parent),
            "mount -t tmpfs -o mode=755 run /run",
            "mount -t tmpfs -o size=64m shm /dev/shm",
        ]
        # UCX finds its devices in sysfs, which shows those of whoever mounted it.
        script.append("mount -t sysfs -o ro sysfs /sys")
        # In order, so that /tmp hides the sources last.
        for target, source in sorted({"/etc/hosts": hosts, **self._mounts}.items()):
            make = (
                f"mkdir -p {target}" if source.is_dir() else f"mkdir -p {Path(target).parent}; touch {target}"
            )
            script += [make, f"mount --bind {source} {target}"]
        script += ["mount -o remount,bind,ro /", 'exec "$@"']
        identity = [
            "setpriv",
            f"--reuid={self._user[0]}",
            f"--regid={self._user[1]}",
            "--clear-groups",
            "--pdeathsig=KILL",
        ]
        variables = [f"{name}={value}" for name, value in self._environment.items()]
        return [
            *self.host.enter,
            "unshare",
            "--mount",
            "sh",
            "-c",
            "; ".join(script),
            "sh",
            *identity,
            "env",
            "-i",
            *variables,
            *arguments,
        ]

    def run(self, *arguments):
        return run(*self.command(arguments))

    def succeeds(self, script):
        return (
            subprocess.run(self.command(["sh", "-c", script]), capture_output=True, timeout=60).returncode
            == 0
        )

    def start(self, *arguments):
        network = self.host.network
        network.logs.append(log := network.scratch() / "log")
        with log.open("w") as output:
            self.process = subprocess.Popen(self.command(arguments), stdout=output, stderr=output)
        network.callback(self.process.wait)
        network.callback(self.process.kill)
        return self

    def get(self, url):
        """Waits for an answer of 200."""
        answers = []

        def is_answered():
            assert self.process.poll() is None
            done = subprocess.run(
                [*self.host.enter, "curl", "-gfsm10", "--noproxy", "*", url], capture_output=True, text=True
            )
            answers.append(done.stdout)
            return done.returncode == 0

        eventually(is_answered, 120)
        return answers[-1]

    def status(self, *flags):
        return json.loads(self.run("kvrouterd", "status", "--json", "--interval=200ms", *flags))


def check_settings(role, *flags, environment=()):
    """What the real command line makes of a daemon's settings. Files that they name must exist."""
    command = shlex.split(f"{ROOT}/.venv/bin/python -m kvrouterd config check {role} --json")
    done = subprocess.run(
        [*command, *flags], env=os.environ | dict(environment), capture_output=True, text=True, cwd=ROOT
    )
    assert (done.returncode, done.stderr) == (0, "")
    return {name: row["value"] for name, row in json.loads(done.stdout).items()}
