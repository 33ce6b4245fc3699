"""Recognising a column, and its unit, from its heading."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property

from sweetspot.quantities import UNITS, Kind

_BRACKETED = re.compile(r"(.*?)[(\[]([^()\[\]]*)[)\]]\s*")


@dataclass(frozen=True)
class Column:
    """A column to look for. A `count` is whole, an `instant` is seconds or a date, and values are in J, W and s."""

    name: str
    kind: Kind
    aliases: tuple[str, ...] = ()
    required: bool = True
    blank: str = ""
    """What an empty cell stands for, if it may be empty."""
    heading: str = ""
    """The one heading that the user gave for it, in place of its name and aliases."""
    unit: str = ""
    """The unit that the user gave, for a heading that has none."""

    def unit_in(self, heading: str) -> str | None:
        """The unit as `heading` writes it ("" for none), or None if the heading is another column's."""
        heading = unicodedata.normalize("NFKC", heading)
        bracketed = _BRACKETED.fullmatch(heading)
        stem, unit = self._split(bracketed[1] if bracketed else heading)
        if self.heading:
            if heading.strip().lower() != unicodedata.normalize("NFKC", self.heading).lower():
                return None
        elif stem not in self._stems:
            return None
        return bracketed[2].strip() if bracketed else unit

    def scale(self, unit: str) -> float | None:
        """What to multiply by for this unit. Where milli and mega differ only in case, the case must be right."""
        units = UNITS[self.kind]
        return units.get(unit, units.get(unit.lower()))

    @cached_property
    def _stems(self) -> set[str]:
        return {self._split(name)[0] for name in (self.name, *self.aliases)}

    def _split(self, text: str) -> tuple[str, str]:
        words = re.findall(r"[^\W_]+", text)
        known = {unit.lower() for unit in UNITS[self.kind]} if self.kind not in ("count", "number") else set()
        unit = words.pop() if len(words) > 1 and words[-1].lower() in known else ""
        if unit and words[-1].lower() == "in":
            words.pop()
        return "".join(words).lower(), unit
