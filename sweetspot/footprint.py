"""From joules to kilowatt-hours, cost and carbon."""

from dataclasses import asdict, dataclass

from sweetspot.errors import InputError

JOULES_PER_KWH = 3.6e6


@dataclass(frozen=True)
class Factors:
    """From GPU energy to cost and carbon. Neither has a default, since both depend on where the GPUs are."""

    pue: float = 1.0
    grid_gco2e_per_kwh: float | None = None
    price_per_kwh: float | None = None

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            least = 1 if name == "pue" else 0
            if value is not None and not least <= value <= 1e9:
                raise InputError(f"--{name.replace('_', '-')} is {value:g}; give a number from {least} to 1e9")

    def footprint(self, joules: float) -> dict[str, float | None]:
        kwh = joules / JOULES_PER_KWH
        grid, price = self.grid_gco2e_per_kwh, self.price_per_kwh
        return {
            "energy_joules": joules,
            "energy_kwh": kwh,
            "cost": None if price is None else kwh * self.pue * price,
            "co2e_grams": None if grid is None else kwh * self.pue * grid,
        }
