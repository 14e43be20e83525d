"""What the store should hold of profiles: made from samples, estimated, corrected from live frames, and dropped."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.profiles.fitting import fit
from dualplane.schemas.control.heartbeat import DeviceReport, ModelTiming
from dualplane.schemas.records.cluster import ModelRecord, ProfileRecord, profile_name
from dualplane.schemas.records.profiles import Cost, RuntimeTrial, Sample, Workload

METHOD = 1
"""Raise it when a release changes what a sample means, or how fast models run."""
MAX_PROFILES = 256
KEPT_UNUSED_S = 30 * 24 * 3600.0
CORRECT_EVERY_S = 60.0

_MAX_SAMPLES = 32
_NOTE_USE_EVERY_S = 24 * 3600.0
_ALL_HEARD_S = 600.0
"""A box that has not joined this long after we started is not merely slow to boot."""
_STEADY_BATCHES = 100
_NOTABLE = 0.1
_NEIGHBOURS = 4


class ModelOnDevice(NamedTuple):
    """What one profile is about: a model's identity, and the name of a kind of device."""

    identity: str
    device: str

    @property
    def name(self) -> str:
        return profile_name(*self)


def wanted_pairs(records: Records, membership: Membership) -> list[ModelOnDevice]:
    """Each model on each kind of device that is there."""
    identities = {model.identity for model in records.of(ModelRecord).values()}
    devices = {device.name for worker in membership.alive("worker") for device in worker.devices}
    return sorted(ModelOnDevice(identity, device) for identity in identities for device in devices)[:MAX_PROFILES]


def unmeasured_pairs(records: Records, membership: Membership) -> Iterator[ModelOnDevice]:
    models = {model.identity: model for model in records.of(ModelRecord).values()}
    devices = [device for worker in membership.alive("worker") for device in worker.devices]
    for pair in wanted_pairs(records, membership):
        if any(can_add(records, models[pair.identity], device) for device in devices if device.name == pair.device):
            yield pair


def can_add(records: Records, model: ModelRecord, device: DeviceReport) -> bool:
    """Whether timing it there would tell what its profile does not, as when a runtime has been installed since."""
    if device.runtimes and model.options.required_runtime not in (None, *device.runtimes):
        return False
    profile = records.of(ProfileRecord).get(profile_name(model.identity, device.name))
    if profile is None or not profile.samples or profile.method < METHOD:
        return True
    tried = {"onnxruntime", *(trial.runtime for trial in profile.trials)}
    return not model.options.required_runtime and not tried.issuperset(device.runtimes)


def measured_profile(
    pair: ModelOnDevice, samples: Sequence[Sample], now: float, trials: Sequence[RuntimeTrial] = ()
) -> ProfileRecord:
    """`now`, here and below, is Unix time."""
    kept = list(samples[:_MAX_SAMPLES])
    profile = _profile(pair, fit(kept).cost(kept[0].workload), now, now)
    return profile.model_copy(update={"samples": kept, "trials": list(trials)})


def next_estimate(records: Records, membership: Membership, now: float) -> ProfileRecord | None:
    """One at a time, since fitting takes a moment. A model's workload is known once any device has timed it."""
    stored = records.of(ProfileRecord)
    measured = [profile for profile in stored.values() if profile.samples]
    for pair in unmeasured_pairs(records, membership):
        old = stored.get(pair.name)
        elsewhere = [profile for profile in measured if profile.identity == pair.identity]
        others = [profile for profile in measured if profile.device == pair.device]
        if not elsewhere or not others or (old and old.samples):
            continue
        newest_at = max(profile.measured_at for profile in (*elsewhere, *others))
        if old is None or old.measured_at < newest_at:
            return _profile(pair, _estimate(elsewhere[:_NEIGHBOURS], others, measured), newest_at, now)
    return None


def amended_profiles(records: Records, membership: Membership, now: float) -> Iterator[ProfileRecord]:
    """Those that live frames contradict, and now and then one that is merely still in use."""
    usages = _steady_usages(membership)
    for pair in wanted_pairs(records, membership):
        profile = records.of(ProfileRecord).get(pair.name)
        if profile is None or now - profile.used_at < CORRECT_EVERY_S:
            continue
        alike = [usage for usage in usages[pair] if usage.runtime in (None, profile.runtime)]
        if correction := _correction(profile, alike):
            yield profile.model_copy(update={**correction, "used_at": now})
        elif now - profile.used_at > _NOTE_USE_EVERY_S:
            yield profile.model_copy(update={"used_at": now})


def stale_profiles(records: Records, membership: Membership, now: float) -> Iterator[str]:
    wanted, stored = {pair.name for pair in wanted_pairs(records, membership)}, records.of(ProfileRecord)
    unused = sorted((profile.used_at, name) for name, profile in stored.items() if name not in wanted)
    for place, (used_at, name) in enumerate(unused):
        has_expired = now - used_at > KEPT_UNUSED_S and membership.listened_s > _ALL_HEARD_S
        if has_expired or place < len(stored) - MAX_PROFILES:
            yield name


def _profile(pair: ModelOnDevice, fitted: Cost, measured_at: float, now: float) -> ProfileRecord:
    return ProfileRecord(
        name=pair.name, **pair._asdict(), method=METHOD, fitted=fitted, measured_at=measured_at, used_at=now
    )


def _estimate(
    elsewhere: Sequence[ProfileRecord], others: Sequence[ProfileRecord], measured: Sequence[ProfileRecord]
) -> Cost:
    """What the device's `others` say of such a workload, times how far the model is off such a trend `elsewhere`."""
    workload, surprises = elsewhere[0].samples[0].workload, []
    for own in elsewhere:
        if peers := [profile for profile in measured if profile.device == own.device and profile is not own]:
            surprises.append(own.fitted.of(1) / _trend(peers, workload).of(1))
    correction = statistics.median(profile.correction for profile in others)
    return _trend(others, workload).times(correction * statistics.median(surprises or [1.0]))


def _trend(profiles: Iterable[ProfileRecord], workload: Workload) -> Cost:
    def distance(profile: ProfileRecord) -> float:
        return abs(math.log(max(profile.samples[0].workload.operations, 1) / max(workload.operations, 1)))

    nearest = sorted(profiles, key=distance)[:_NEIGHBOURS]
    return fit([sample for profile in nearest for sample in profile.samples]).cost(workload)


def _steady_usages(membership: Membership) -> defaultdict[ModelOnDevice, list[ModelTiming]]:
    """A worker's figure starts from its warm-up, and needs many batches to forget it."""
    usages: defaultdict[ModelOnDevice, list[ModelTiming]] = defaultdict(list)
    for worker in membership.alive("worker"):
        for report in worker.heartbeat.models:
            for device in worker.devices:
                usage = report.devices.get(device.id)
                if usage and usage.service_s > 0 and usage.frames >= _STEADY_BATCHES * usage.batch > 0:
                    usages[ModelOnDevice(report.identity, device.name)].append(usage)
    return usages


def _correction(profile: ProfileRecord, usages: Sequence[ModelTiming]) -> dict[str, float]:
    """The fields to change, if the middle one of the workers is notably off the profile."""
    found = sorted((usage.service_s * usage.batch / profile.fitted.of(usage.batch), usage.batch) for usage in usages)
    if not found:
        return {}
    correction, batch = found[(len(found) - 1) // 2]
    service_s = correction * profile.fitted.of(batch) / batch
    error = max(abs(correction / profile.correction - 1), abs(service_s / profile.service_s - 1))
    return {"correction": correction, "batch": batch} if error > _NOTABLE else {}
