"""The gateway's parts, wired together, as the routes see them."""

import contextlib
from collections import Counter

from dualplane.gateway.auth.access import Authenticator, Caller
from dualplane.gateway.auth.admin_token import AdminToken
from dualplane.gateway.auth.broker_users import BrokerCredentials, BrokerUsers
from dualplane.gateway.controllers.video_jobs import VideoJobController
from dualplane.gateway.dashboard.cameras import CameraService
from dualplane.gateway.dashboard.previews import PreviewService
from dualplane.gateway.health.disk_monitor import DiskMonitor
from dualplane.gateway.health.disks import disk_problems
from dualplane.gateway.health.progress import holder_of
from dualplane.gateway.infer import InferService
from dualplane.gateway.jobs.files import JobFiles
from dualplane.gateway.jobs.service import JobService
from dualplane.gateway.outputs.dispatch import Dispatch
from dualplane.gateway.producers import ProducerService
from dualplane.gateway.rpc import RpcClient
from dualplane.gateway.state.dry_runs import DryRuns
from dualplane.gateway.state.model_files import ModelFiles
from dualplane.gateway.state.streams import StreamService
from dualplane.gateway.state.subscriptions import SubscriptionService
from dualplane.gateway.state.tokens import TokenService
from dualplane.gateway.state.workers import WorkerService
from dualplane.gateway.state.writer import StateWriter
from dualplane.gateway.status.backlogs import SubscriptionBacklogs
from dualplane.gateway.status.checkups import CheckupService
from dualplane.gateway.status.cluster import Observations, list_profiles
from dualplane.gateway.status.explanation import explain
from dualplane.gateway.status.monitor import HealthMonitor
from dualplane.gateway.status.subscriptions import subscription_statuses
from dualplane.gateway.status.tenant_view import subscription_for_tenant
from dualplane.gateway.status.usage import build_usage
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.tenancy.metering import utc_day
from dualplane.runtime.control.plane import ControlPlane, worker_requests
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.data.plane import Topology
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.runtime.service.base import Spawn
from dualplane.runtime.service.settings import Settings
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api.explanation import ExplainReply, ExplainRequest, Explanation
from dualplane.schemas.api.status import Profiles, Status, SubscriptionList
from dualplane.schemas.api.usage import Period, UsageReport
from dualplane.schemas.control.checkup import CheckupReply
from dualplane.schemas.control.messages import MeasureReply
from dualplane.schemas.names import tenant_of

_INQUIRY_TIMEOUT_S = 2.0


class Desk:
    def __init__(
        self,
        settings: Settings,
        control: ControlPlane,
        store: Store,
        membership: Membership,
        data: DataPlanes,
        topology: Topology,
        spawn: Spawn,
    ) -> None:
        self.data = data
        self.admin_token = AdminToken(settings, store)
        self.doorman = Authenticator(self.admin_token.current, settings.required("files_token"), store.records)
        self.broker_users = BrokerUsers(store, topology, self.doorman, self.admin_token)
        self.passes = BrokerCredentials(self.broker_users, settings)
        self.files = ModelFiles(ModelFolder(settings.dir))
        self.dry_runs = DryRuns(settings.name, control, store.records, membership)
        self.outputs = Dispatch(store.records, data, topology, spawn, settings.dir, settings.tls_ca)
        self.editor = StateWriter(store, membership, topology, data, self.files, self.dry_runs, self.outputs)
        self.streams = StreamService(self.editor, membership, data)
        self.subscriptions = SubscriptionService(self.editor, store, self.broker_users)
        self.backlogs = SubscriptionBacklogs(store.records, topology)
        self.relay = ProducerService(self.streams, data)
        self.questions = InferService(self.editor, self.streams, data, spawn)
        self.drains = WorkerService(self.editor, store, membership)
        self.tokens = TokenService(self.editor, store, topology, self.doorman, self.broker_users, self.admin_token)
        self.jobs = JobService(self.editor, store, membership, JobFiles(settings.dir))
        self.video_jobs = VideoJobController(self.editor, store, self.jobs.files, data, spawn)
        self.tickets = RpcClient(settings.name, control)
        self.checkups = CheckupService(self.tickets, membership, topology, control)
        self.cameras = CameraService(self.editor, self.streams)
        self.previews = PreviewService(store.records, control, data, topology, spawn)
        self.replies: Counter[int] = Counter()
        self.disks = DiskMonitor(settings, membership, topology)
        self.health = HealthMonitor(store, membership, data, topology, self._observe)
        self._store = store
        self._membership = membership

    def status(self, caller: Caller) -> Status:
        return self.health.status() if caller.tenant is None else self.health.tenant_status(caller.tenant)

    async def list_subscriptions(self, caller: Caller) -> SubscriptionList:
        await self.backlogs.refresh()
        listed = subscription_statuses(self._store.records, self.backlogs.latest())
        if caller.tenant is not None:
            listed = [subscription_for_tenant(each) for each in listed]
        return SubscriptionList(subscriptions=[each for each in listed if caller.sees(tenant_of(each.name))])

    def receive(self, answer: CheckupReply | ExplainReply | MeasureReply) -> None:
        if isinstance(answer, MeasureReply):
            self.dry_runs.receive(answer)
        else:
            self.tickets.receive(answer)

    async def explain(self, stream: str, caller: Caller) -> Explanation:
        self.streams.find(stream)
        told = None
        if worker := holder_of(stream, self._store.records, self._membership):
            with contextlib.suppress(TimeoutError):
                subject = worker_requests(worker.name)
                told = await self.tickets.ask(ExplainReply, subject, ExplainRequest, _INQUIRY_TIMEOUT_S, stream=stream)
        record, status = self.streams.find(stream), self.status(caller)
        return explain(record, status, self._store.records, self._membership, told, with_machines=caller.runs_cluster)

    def profiles(self) -> Profiles:
        return list_profiles(self._store.records)

    def usage(self, period: Period, caller: Caller) -> UsageReport:
        return build_usage(self._store.records, period, utc_day(wall_s()), caller.sees)

    def _observe(self) -> Observations:
        jobs = self.jobs.list(self.doorman.first_admin, ended=0)
        problems = [*disk_problems(self.disks.latest()), *self.outputs.problems()]
        return Observations(problems, jobs, self.backlogs.latest(), blocked=self.relay.blocked())
