"""When a request is sent, and to which replica of its model."""

from serving.scheduling.jobs import Job, NoReplica
from serving.scheduling.scheduler import Scheduler, Slot

__all__ = ["Job", "NoReplica", "Scheduler", "Slot"]
