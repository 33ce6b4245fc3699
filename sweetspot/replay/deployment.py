"""What a request log is replayed on."""

from dataclasses import dataclass, field, replace

from sweetspot.errors import InputError
from sweetspot.model.cost import Cost
from sweetspot.model.profile import Profile
from sweetspot.scheduling.settings import SchedulingSettings

MAX_REPLICAS = 1000


@dataclass(frozen=True, slots=True)
class Deployment:
    """Replicas of one model, and how requests reach them. The defaults are stock serving."""

    profile: Profile
    replicas: int = 1
    scheduling: SchedulingSettings = field(default_factory=SchedulingSettings)
    gateway: bool = False
    """Whether the gateway's dispatcher holds and routes the requests. Otherwise the replicas take them in turn."""
    pace_ms: float | None = None
    """The pace of all streamed answer text. None leaves each request the pace that the log gives it."""
    unread_pace_ms: float | None = None
    """The pace of the log's unread tokens. None leaves each request the pace that the log gives it."""
    known_lengths: bool = False
    """Whether the dispatcher sees each answer's true length as its cap. Otherwise it must guess."""

    def with_target(self, target_token_ms: float | None) -> "Deployment":
        """This deployment behind a gateway that packs to a time a token, or that balances if there is none."""
        settings = self.scheduling.model_copy(update={"target_token_ms": target_token_ms})
        return replace(self, gateway=True, scheduling=settings)

    @property
    def gpus(self) -> int:
        return self.replicas * self.profile.gpu_count

    @property
    def time(self) -> Cost:
        """The profile's seconds, without which nothing can be simulated."""
        if self.profile.time is None:
            raise InputError(
                f"The profile {self.profile.name} has no times, so it cannot simulate the load from arrivals. Fit it "
                "to runs with duration_s. `estimate` also takes a log with end times, or --concurrency."
            )
        return self.profile.time
