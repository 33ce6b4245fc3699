"""The `energy` object of an answer, and quotes."""

from operator import itemgetter
from statistics import fmean

from serving.api.dialects import Json
from serving.limits import UNBOUNDED
from serving.metering.charges import ReplicaEnergy
from serving.pricing import Usage
from serving.truncation.planner import RequestPlan
from serving.upstreams.models import Model
from sweetspot import Profile, predict


def energy_object(
    model: Model, plan: RequestPlan, usage: Usage, joules: float, profile_joules: float | None, learned: Profile | None
) -> Json:
    """The `energy` object of an answer or a quote.

    `joules` is the charge, and `profile_joules` what it would be without a meter's correction. The range and the
    warnings are those of one of the request's answers, by the profile that set the charge: any `learned` one.
    """
    lengths = usage.each(plan.pricing.prompts, plan.pricing.sequences)
    prompt, output, cached = (min(tokens, UNBOUNDED) for tokens in lengths)
    one = predict(prompt, output, concurrency=usage.concurrency, cached_tokens=cached, profile=learned or model.profile)
    scale = joules / one.energy_joules if one.energy_joules else 0.0
    energy = {
        "energy_joules": joules,
        "low_joules": one.low_joules * scale,
        "high_joules": one.high_joules * scale,
        "method": "estimated",
        "profile": model.profile.name,
        "concurrency": usage.concurrency,
        "warnings": [*filter(None, [model.profile_warning]), *one.warnings],
        **plan.report(),
    }
    if profile_joules and profile_joules != joules:
        energy["correction"] = joules / profile_joules
    return energy


def quote(model: Model, plan: RequestPlan, concurrency: float | None, accounts: list[ReplicaEnergy]) -> Json:
    """What a planned request costs if it writes as much as it may."""
    pricing = plan.pricing

    def joules(usage: Usage) -> float:
        return fmean(account.charge(model.name, pricing, usage).joules for account in accounts)

    output_tokens = model.config.truncation.answer_tokens if plan.output_cap is None else plan.output_cap
    load = concurrency or pricing.concurrency
    usage = Usage(plan.input_tokens, output_tokens * pricing.sequences, plan.cached_tokens, load)
    metered = any(account.correction.learnt or account.learned for account in accounts)
    charge, uncorrected = joules(usage), pricing.of(usage) if metered else None
    each = (energy_object(model, plan, usage, charge, uncorrected, account.learned) for account in accounts)
    energy = max(each, key=itemgetter("high_joules"))  # any replica may get the request
    energy["warnings"] += plan.warnings + ["output_assumed"] * (plan.output_cap is None)
    energy["warnings"] += ["summary_not_quoted"] * (plan.summarizer is not None)
    now = usage._replace(concurrency=max(a.load.in_flight for a in accounts) + max(1, pricing.sequences))
    return {
        "object": "energy.quote",
        "model": model.name,
        "input_tokens": usage.input_tokens,
        "cached_tokens": usage.cached_tokens,
        "output_tokens": usage.output_tokens,
        **energy,
        "current_load": {"concurrency": now.concurrency, "energy_joules": joules(now)},
    }
