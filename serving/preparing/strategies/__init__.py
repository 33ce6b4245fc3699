"""The ways to make a chat fit, one file each."""

from serving.preparing.strategies.extract import Extract
from serving.preparing.strategies.mask import Mask
from serving.preparing.strategies.summarize import Summarize
from serving.preparing.strategies.turns import Turns

STRATEGIES: dict[str, type[Turns]] = {"turns": Turns, "extract": Extract, "mask": Mask, "summarize": Summarize}
