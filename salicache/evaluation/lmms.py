"""The model `salicache` for lmms-eval, which finds `MANIFEST` through an entry point."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from lmms_eval.api.model import lmms
from lmms_eval.models.registry_v2 import ModelManifest
from tqdm import tqdm

import salicache
from salicache.cli.common import DEFAULT_MODEL
from salicache.errors import InputError
from salicache.sampling import read_for

MANIFEST = ModelManifest("salicache", simple_class_path=f"{__name__}.PrunedModel")


class PrunedModel(lmms):  # type: ignore[misc]
    """A pruned model for lmms-eval. `--model_args` are these parameters and the fields of `Options`."""

    def __init__(
        self,
        pretrained: str = DEFAULT_MODEL,
        frames: int = 32,
        sample: str = "even",
        dtype: str = "auto",
        device: str | None = None,
        batch_size: int | str = 1,
        preset: str | None = None,
        **changes: Any,
    ) -> None:
        from salicache.loading import load_model

        super().__init__()
        if str(batch_size) != "1":
            raise InputError(f"batch_size is {batch_size}; salicache answers one question at a time, so give 1.")
        self._options = salicache.resolve_options(preset, **changes)
        limits = salicache.Limits(max_duration_s=None, timeout_s=None)  # one video must not end a run
        geometry = salicache.model_geometry(pretrained)
        self._read = partial(read_for, geometry, frames=frames, sample=sample, limits=limits)
        self._model, self._processor = load_model(pretrained, device, dtype)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        answers, last, video = [], None, None
        for request in tqdm(requests, desc="Answering"):
            question, settings, visuals_of, number, task, split = request.args
            visuals = list(visuals_of(self.task_dict[task][split][number]) or ())
            paths = [each for each in visuals if isinstance(each, str)]
            if not visuals or (paths and len(visuals) > 1):
                raise InputError(f"Question {number} of {task} does not have one video; choose a task about videos.")
            if not paths or paths != last:  # a video's questions usually follow one another
                video, last = self._read(paths[0] if paths else visuals), paths
            answers.append(self._answer(video, question, settings))
        return answers

    def _answer(self, video: salicache.Video | None, question: str, settings: dict[str, Any]) -> str:
        inputs = salicache.prepare_inputs(self._model, self._processor, video, question)
        names = ("max_new_tokens", "num_beams", *(("temperature", "top_p") if settings.get("temperature") else ()))
        generation = {"max_new_tokens": 256, **{name: settings[name] for name in names if name in settings}}
        with salicache.pruning(self._model, preset=self._options):
            output = self._model.generate(**inputs, **generation, do_sample="temperature" in names)
        answer: str = self._processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        stops, answer = settings.get("until") or (), answer.lstrip()
        for stop in filter(None, [stops] if isinstance(stops, str) else stops):
            answer = answer.partition(stop)[0]
        return answer.strip()

    def loglikelihood(self, requests: Sequence[Any]) -> NoReturn:
        raise InputError("salicache runs only tasks whose output_type is generate_until, such as videomme and mvbench.")

    generate_until_multi_round = loglikelihood
