"""The one sum behind every limit, quote, reservation and charge."""

from typing import NamedTuple

from sweetspot import Cost


class Usage(NamedTuple):
    """The tokens of a request, summed over its prompts and sequences, and the load that it ran under."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    concurrency: float = 1.0


class Pricing(NamedTuple):
    """Prices `prompts` prompts of one length, each answered `choices` times."""

    cost: Cost
    concurrency: float
    prompts: int = 1
    choices: int = 1
    extra_joules: float = 0.0
    """Work that tokens do not describe, such as a vision tower's."""

    @property
    def sequences(self) -> int:
        return self.prompts * self.choices

    def joules(self, input_tokens: float, output_tokens: float, cached_tokens: float = 0) -> float:
        """Given the lengths of one prompt and one answer."""
        decode = self.choices * self.cost.decode(input_tokens, output_tokens, self.concurrency)
        return self.prompts * (self.cost.prefill(input_tokens, cached_tokens) + decode) + self.extra_joules

    def of(self, usage: Usage) -> float:
        """Given the request's totals, and at the load that they state."""
        cost, _, prompts, choices, extra_joules = self
        lengths = usage.input_tokens / prompts, usage.output_tokens / self.sequences, usage.cached_tokens / prompts
        return Pricing(cost, usage.concurrency, prompts, choices, extra_joules).joules(*lengths)
