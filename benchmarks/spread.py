"""How evenly nodes are loaded by the extender, beside kube-scheduler alone. See docs/results/networks.md."""

import argparse
import json
import random
import statistics
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from tests.support.kube import objects
from tests.support.kube.control_plane import Manifest
from tests.support.kube.installation import Installation, base_manifests, installation
from tests.support.kube.workers import CORES, worker_beat, worker_records

ARMS = ("default", "default_gpu_aware", "dualplane")
SCENES = ("pods_only", "with_workers")

_PRODUCT = "NVIDIA-A100"
_NODES = {f"node-{number}": 8 if number % 2 else 4 for number in range(12)}
"""GPUs. Each comes with eight cores."""
_FILLED = 0.5
_TEAM = "team"

_BY_GPUS = {"type": "LeastAllocated", "resources": [{"name": objects.GPU, "weight": 1}]}
_BASELINES = {
    "apiVersion": "kubescheduler.config.k8s.io/v1",
    "kind": "KubeSchedulerConfiguration",
    "leaderElection": {"leaderElect": False},
    "profiles": [
        {"schedulerName": "default"},
        {
            "schedulerName": "default-gpu-aware",
            "plugins": {"score": {"enabled": [{"name": "NodeResourcesFit", "weight": 5}]}},
            "pluginConfig": [{"name": "NodeResourcesFit", "args": {"scoringStrategy": _BY_GPUS}}],
        },
    ],
}


def draw_pods(rng: random.Random) -> list[tuple[int, int]]:
    """GPUs and cores."""
    pods: list[tuple[int, int]] = []
    while sum(gpus for gpus, _ in pods) < _FILLED * sum(_NODES.values()):
        gpus = rng.choice((1, 1, 1, 2))
        pods.append((gpus, gpus * rng.randint(2, 7)))
    return pods


def prepare(site: Installation) -> None:
    plane = site.plane
    for node, gpus in _NODES.items():
        plane.create(objects.node(node, _PRODUCT, gpus, cores=8 * gpus))
        site.management.put(worker_records(node))
    plane.create(objects.namespace(_TEAM, tenant="default"))
    plane.create(objects.namespace("workers", exempt="true"))
    for node in _NODES:
        plane.create(objects.pod(f"workers/worker-{node}", _PRODUCT, gpus=0, cores=CORES, nodeName=node))
    plane.start_scheduler("baselines", _BASELINES, plane.admin_token)
    # Without the admission policy, which would keep the pods from the baselines.
    site.install([each for each in base_manifests() if not each["kind"].startswith("ValidatingAdmission")])


def set_loads(site: Installation, loads: dict[str, float]) -> None:
    site.management.workers = [worker_beat(node, f"worker-{node}", load) for node, load in loads.items()]
    lines = [f'dualplane_node_worker_load{{node="{node}"}} {load}\n' for node, load in loads.items()]
    site.plane.until(lambda: all(line in site.monitor("metrics").text for line in lines))


def place(site: Installation, arm: str, pods: list[tuple[int, int]]) -> dict[str, float]:
    """The share of each node's GPUs that the pods then hold."""
    manifests: list[Manifest] = [
        objects.pod(f"{_TEAM}/pod-{number}", _PRODUCT, gpus, cores, schedulerName=arm.replace("_", "-"))
        for number, (gpus, cores) in enumerate(pods)
    ]
    for manifest in manifests:
        site.plane.create(manifest)
    site.plane.until(lambda: len(site.bound(_TEAM)) == len(pods))
    bound, used = site.bound(_TEAM), Counter[str]()
    for number, (gpus, _) in enumerate(pods):
        used[bound[f"pod-{number}"]] += gpus
    site.remove(_TEAM)
    site.plane.until(lambda: 'dualplane_pod_gpus{tenant="default"} 0.0' in site.monitor("metrics").text)
    return {node: used[node] / gpus for node, gpus in _NODES.items()}


def figures(shares: dict[str, float], worker_loads: dict[str, float]) -> dict[str, float]:
    loads = [(shares[node] + worker_loads[node]) / 2 for node in _NODES]
    return {
        "load_stdev": statistics.pstdev(loads),
        "load_range": max(loads) - min(loads),
        "gpu_share_stdev": statistics.pstdev(shares.values()),
    }


def measure(site: Installation, rounds: int) -> dict[str, Any]:
    runs: dict[str, dict[str, list[dict[str, float]]]] = {scene: {arm: [] for arm in ARMS} for scene in SCENES}
    for seed in range(rounds):
        rng = random.Random(seed)
        pods = draw_pods(rng)
        for scene in SCENES:
            loads = {node: rng.randint(0, 90) / 100 if scene == "with_workers" else 0.0 for node in _NODES}
            set_loads(site, loads)
            for arm in (*ARMS[seed % len(ARMS) :], *ARMS[: seed % len(ARMS)]):
                runs[scene][arm].append(figures(place(site, arm, pods), loads))
    return {
        scene: {
            arm: {name: round(statistics.fmean(run[name] for run in each), 4) for name in each[0]}
            for arm, each in arms.items()
        }
        for scene, arms in runs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--rounds", type=int, default=9, help="sets of pods, each placed by every arm")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    with tempfile.TemporaryDirectory() as folder, installation(Path(folder)) as site:
        prepare(site)
        scenes = measure(site, arguments.rounds)
    if arguments.json:
        print(json.dumps({"nodes": len(_NODES), "gpus": sum(_NODES.values()), "rounds": arguments.rounds, **scenes}))
        return
    for scene, arms in scenes.items():
        for arm, found in arms.items():
            print(f"{scene:13} {arm:18}", *(f"{name} {value:.3f}" for name, value in found.items()))


if __name__ == "__main__":
    main()
