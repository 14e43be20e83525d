"""The scheduler's decisions on jobs, with runners that do as they are told by their next heartbeat."""

from dualplane.policy.jobs.planner import JobPlanner, records_to_delete
from dualplane.policy.jobs.reconciliation import plan_job_updates
from dualplane.schemas.api.jobs import ContainerWork, Duration, VideoWork
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.control.jobs import JobReport
from dualplane.schemas.records.cluster import TenantRecord
from dualplane.schemas.records.jobs import ImageRecord, JobForecast, JobRecord, JobRun, PastJob
from tests.support.fakes.cluster import FakeCluster, device

GIB = 2**30


class FakeJobCluster(FakeCluster):
    def __init__(self, **tenants):
        super().__init__()
        self.planner = JobPlanner()
        self.containers = {}
        """By runner, and then by job: the assignment and the report."""
        self.stubborn = set()
        """Jobs whose containers ignore the order to go."""
        self.writes = 0
        self.put(ImageRecord(name="train*"))
        for name, spec in tenants.items():
            self.put(TenantRecord(name=name, spec=spec))

    def runner(self, name, *gpus, cores=8, memory=64 * GIB, host=None, **fields):
        devices = [device("cpu", slots=cores), *(device(f"cuda:{number}", kind) for number, kind in enumerate(gpus))]
        self.containers.setdefault(name, {})
        self.beating[name] = Heartbeat(
            role="runner", name=name, host=host or name, pid=1, devices=devices, memory_bytes=memory, **fields
        )

    def submit(self, name, tenant="default", *, run_s=None, high=1, priority=0, work=None, **asks):
        work = work or ContainerWork(image="train", **asks)
        self.put(JobRecord(name=name, tenant=tenant, user="u", priority=priority, work=work, submitted_at=self.now_s))
        if run_s:
            by_kind = run_s if isinstance(run_s, dict) else {"any": run_s}
            durations = {kind: Duration(low_s=s, median_s=s, high_s=s * high) for kind, s in by_kind.items()}
            self.put(JobForecast(name=name, durations=durations, method="given"))
        self.now_s += 0.001

    def video(self, name, tenant="default", priority=0):
        self.submit(name, tenant, priority=priority, work=VideoWork(file="0" * 32, model="m"))

    def cancel(self, job):
        self.put(self.records.of(JobRecord)[job].model_copy(update={"cancelled": True}))

    def exit(self, job, code=0):
        for held in self.containers.values():
            if job in held:
                assignment, report = held[job]
                ending = {"state": "ended", "exit_code": code, "ended_at": self.now_s}
                held[job] = assignment, report.model_copy(update=ending)

    def run(self, seconds=5):
        for _ in range(seconds):
            self.decide()
            self.obey()
            for kind, name in list(records_to_delete(self.records)):
                self.delete(kind, name)
        return self.running()

    def decide(self):
        for name in self.containers.keys() & self.beating.keys():
            reports = [report for _, report in self.containers[name].values()]
            self.beating[name] = self.beating[name].model_copy(update={"jobs": reports})
        self.schedule()
        for step in (self.planner.settle, self.planner.plan):
            for record in step(self.records, self.membership, self.now_s, self.now_s):
                self.put(record)
                self.writes += 1

    def obey(self):
        for runner, orders in plan_job_updates(self.records, self.membership):
            held = self.containers[runner]
            for job, number in orders.remove.items():
                if job in held and held[job][1].attempt <= number and job not in self.stubborn:
                    del held[job]
            for assignment in orders.start:
                report = JobReport(
                    job=assignment.job, attempt=assignment.attempt.number, state="running", started_at=self.now_s
                )
                held.setdefault(assignment.job, (assignment, report))

    def running(self):
        return {name for name, run in self.records.of(JobRun).items() if run.attempt}

    def run_of(self, job):
        return self.records.of(JobRun)[job]

    def past(self, job):
        return self.records.of(PastJob)[job]
