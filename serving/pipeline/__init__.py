"""A request's way: authenticate, prepare, reserve, schedule, forward, settle. docs/architecture.md is the map."""

from serving.accounting.service import Accounting
from serving.accounting.stored_responses import StoredResponses
from serving.api.intake import Intake
from serving.truncation.summaries import Summaries
from serving.upstreams.models import Models


class Pipeline:
    """What all requests share. Each route is a function of this, a request with its key, and the request's caller."""

    def __init__(self, models: Models, accounting: Accounting, intake: Intake) -> None:
        self.models, self.accounting, self.intake = models, accounting, intake
        self.stored, self.summaries = StoredResponses(accounting), Summaries(models.find)
