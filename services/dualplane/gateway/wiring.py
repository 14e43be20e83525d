"""The composition root: makes each part of the gateway once, and hands it the parts that it needs."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from dualplane.gateway.auth.access import Authenticator
from dualplane.gateway.auth.admin_token import AdminToken
from dualplane.gateway.auth.broker_users import BrokerCredentials, BrokerUsers
from dualplane.gateway.controllers.controller import Controller, controller_problems
from dualplane.gateway.controllers.outputs import OutputsController
from dualplane.gateway.controllers.queue_repair import repair_queues
from dualplane.gateway.controllers.service_login import ServiceLogin
from dualplane.gateway.controllers.store_cleanup import scrub, sweep_tombstones
from dualplane.gateway.controllers.video_jobs import VideoJobController
from dualplane.gateway.dashboard.cameras import CameraService
from dualplane.gateway.dashboard.models import ModelUploadService
from dualplane.gateway.dashboard.previews import PreviewService
from dualplane.gateway.health.disks import disk_problems
from dualplane.gateway.health.probes import BacklogProbe, DiskProbe, QueueProbe, RabbitProbe
from dualplane.gateway.history.service import HistoryReader
from dualplane.gateway.jobs.files import JobFiles
from dualplane.gateway.jobs.service import JobService
from dualplane.gateway.outputs import OutputsClient
from dualplane.gateway.producers import InferService, ProducerService
from dualplane.gateway.queues.manager import QueueManager
from dualplane.gateway.state.models import ModelService
from dualplane.gateway.state.replacements import ReplacementService
from dualplane.gateway.state.site import DryRunService, SiteService
from dualplane.gateway.state.site_plan import tenants
from dualplane.gateway.state.streams import StreamService
from dualplane.gateway.state.subscriptions import SubscriptionService
from dualplane.gateway.state.tokens import TokenService
from dualplane.gateway.state.workers import WorkerService
from dualplane.gateway.state.writer import StateWriter
from dualplane.gateway.status.cluster import Observations
from dualplane.gateway.status.monitor import HealthMonitor
from dualplane.gateway.status.service import CheckupService, RpcClient, StatusService
from dualplane.policy.cluster.membership import Membership
from dualplane.runtime.control.keys import HISTORY_BROKER_USER, OUTPUTS_BROKER_USER, Keys
from dualplane.runtime.control.plane import ControlPlane
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.data.plane import Topology
from dualplane.runtime.files.disks import DiskMeter
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.runtime.http.history import HistoryClient
from dualplane.runtime.service.base import Spawn
from dualplane.runtime.service.pace import Pace
from dualplane.runtime.service.settings import Settings
from dualplane.schemas.api import causes
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.records.base import Record
from dualplane.schemas.records.cluster import OutputRecord, RetiredQueue
from dualplane.schemas.records.jobs import JobRecord
from dualplane.schemas.wire.previews import WATCH_LEASE_S

REPAIR_PERIOD_S = 5.0
_STEADY_REPAIRS = 4
"""While nothing changes or fails, one repair in so many is made. Each asks RabbitMQ for several listings."""


class Wiring:
    """The gateway's table of contents. Only the `Gateway` service holds it; no route or controller can reach it."""

    def __init__(
        self,
        settings: Settings,
        control: ControlPlane,
        store: Store,
        membership: Membership,
        data: DataPlanes,
        topology: Topology,
        own_disks: DiskMeter,
        spawn: Spawn,
        pace: Pace,
    ) -> None:
        records, host = store.records, settings.box or socket.gethostname()
        model_folder, job_files = ModelFolder(settings.dir), JobFiles(settings.dir)
        self.rpc = RpcClient(settings.name, control)
        self.outputs = OutputsClient(settings.name, control, records, membership)

        # Who may do what.
        self.admin_token = AdminToken(settings, store)
        self.authenticator = Authenticator(self.admin_token.current, settings.required("files_token"), records)
        self.broker_users = BrokerUsers(store, topology, self.authenticator, self.admin_token)
        self.credentials = BrokerCredentials(self.broker_users, settings)

        # Changes to the desired state.
        queues = QueueManager(store, membership, topology, data, keep_history=settings.keep_history)
        self.caps, self.history_queues = queues.caps, queues.history
        self.writer = writer = StateWriter(store, membership, data, queues)
        models = ModelService(writer, model_folder)
        replacements = ReplacementService(control, records, membership)
        self.dry_runs = DryRunService(settings.name, control, records, membership, replacements)
        keys = Keys.of("gateway", settings)
        self.history = HistoryReader(HistoryClient(settings, keys), keys, records)
        check_erasures = self.history.check_nothing_is_erased if settings.keep_history else None
        self.site = SiteService(
            writer, membership, models, replacements, self.dry_runs, self.broker_users, check_erasures
        )
        self.tokens = TokenService(writer, topology, self.authenticator, self.broker_users, self.admin_token)
        self.streams = StreamService(writer, models, replacements, membership, data)
        self.subscriptions = SubscriptionService(writer, queues, self.broker_users, self.tokens, data)
        workers = WorkerService(writer, store, membership)
        jobs = JobService(writer, models, membership, job_files)
        cameras = CameraService(writer, models, replacements)
        uploads = ModelUploadService(writer, models, model_folder)

        # Frames and pictures that pass through the gateway.
        self.producers = ProducerService(self.streams, data)
        infer = InferService(queues, self.streams, data, spawn)
        previews = PreviewService(records, control, data, topology, spawn)

        # What the gateway reports.
        def observe() -> Observations:
            failures = controller_problems(self.controllers)
            problems = [
                *failures,
                *disk_problems(self.disks.latest()),
                *self.outputs.problems(),
                *queues.history.problems(),
            ]
            open_jobs = jobs.list(self.authenticator.first_admin, ended=0)
            return Observations(
                problems,
                open_jobs,
                backlogs.latest(),
                blocked=self.producers.blocked(),
                needs_history=settings.keep_history,
            )

        self.brokers = RabbitProbe(topology, data)
        self.disks = DiskProbe(host, own_disks, membership, self.brokers)
        quiet_queues, backlogs = QueueProbe(records, data), BacklogProbe(records, topology)
        self.health = HealthMonitor(store, membership, self.brokers, quiet_queues, observe)
        status = StatusService(records, membership, self.health, backlogs, self.rpc)
        checkups = CheckupService(self.rpc, membership, topology, control)

        # What a route may ask for, by its type.
        self.for_routes: list[object] = [
            *(self.authenticator, self.credentials, self.tokens),
            *(self.site, self.streams, self.subscriptions, workers, jobs, cameras, uploads),
            *(self.producers, infer, previews, status, checkups, self.history),
            *(self.outputs, store, records, model_folder, job_files),
        ]

        # All periodic work. Each step has a task of its own, so that a slow RabbitMQ does not leave our records stale.
        self.repair_queues = partial(repair_queues, writer, queues, topology, self.brokers)
        video_jobs = VideoJobController(writer, membership, job_files, data, spawn)
        outputs = OutputsController(writer, store, topology, queues, self.outputs)
        outputs_login = ServiceLogin(
            topology, OUTPUTS_BROKER_USER, keys.outputs_broker_password, "read_outputs", outputs.tenants
        )
        history_login = ServiceLogin(
            topology, HISTORY_BROKER_USER, keys.history_broker_password, "read_history", partial(tenants, records)
        )
        logins = [outputs_login, history_login] if settings.keep_history else [outputs_login]
        writer.on_new_tenant += [login.on_new_tenant for login in logins]
        self.store_changed = asyncio.Event()

        def repair(name: str, step: Callable[[], Awaitable[None]], **more: Any) -> Controller:
            return Controller(name, REPAIR_PERIOD_S, step, steady_s=_STEADY_REPAIRS * REPAIR_PERIOD_S, **more)

        async def poll_alarms() -> None:
            await self.brokers.poll_alarms()
            if self.brokers.alarms:  # The broker may come back without its queues.
                pace.quicken(REPAIR_PERIOD_S)

        def any_stored(*kinds: type[Record]) -> Callable[[], bool]:
            return lambda: any(map(records.of, kinds))

        self.controllers = [
            Controller("NATS", 1.0, store.refresh, causes.STORE_DOWN, trigger=self.store_changed, steady_s=4.0),
            repair("RabbitMQ", self.repair_queues, has_work=any_stored(RetiredQueue)),
            Controller("RabbitMQ", 0.25, self.caps.make_room_for_moves, steady_s=4.0),
            repair("RabbitMQ's users", self.broker_users.reconcile),
            repair("the admin token", self.admin_token.reconcile),
            repair("secrets in clear", partial(scrub, store, control, writer.editing)),
            repair("models' inputs", models.note_inputs),
            repair("catalog thresholds", models.update_thresholds),
            *(repair(f"the login {login.username}", login.grant) for login in logins),
            repair("the history's queues", queues.history.poll),
            repair("edited outputs", outputs.tidy, has_work=any_stored(OutputRecord)),
            Controller("deleted outputs", REPAIR_PERIOD_S, outputs.finish_deletions, trigger=queues.outputs_changed),
            Controller("outputs' reports", 1.0, self.outputs.poll, steady_s=10.0, has_work=any_stored(OutputRecord)),
            Controller("tombstones", 60.0, partial(sweep_tombstones, store)),
            Controller("video jobs", 0.5, video_jobs.reconcile, steady_s=10.0, has_work=any_stored(JobRecord)),
            Controller("jobs' files", 30.0, video_jobs.sweep),
            Controller("idle producers", 5.0, self.producers.close_idle),
            Controller("previews", WATCH_LEASE_S / 3, previews.reconcile, trigger=previews.changed),
            Controller("RabbitMQ's alarms", 2.0, poll_alarms),
            Controller("RabbitMQ's nodes", 3.0, self.brokers.poll_nodes, steady_s=9.0),
            Controller("quiet streams", 1.0, quiet_queues.poll),
            Controller("backlogs", 1.0, backlogs.poll, trigger=backlogs.requested, steady_s=2.0),
            Controller("streams' progress", 1.0, lambda: self.health.track(self.producers.blocked())),
            Controller("health", 1.0, self.health.check, steady_s=4.0, has_work=self.health.is_site_large),
            Controller("NATS", 1.0, self.health.save, causes.STORE_DOWN, steady_s=4.0),
        ]

    async def prepare(self) -> None:
        """What must be in order before the first request."""
        await self.admin_token.start()
        await self.brokers.poll_nodes()
        await self.repair_queues()
        with contextlib.suppress(Unavailable):  # Its controller tries again, and reports it.
            await self.broker_users.reconcile()
