import json
import subprocess
import sys

import cv2
import pytest
import torch

import salicache
from salicache import overlay
from salicache.cli import main
from tests.video import clips, models


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """With mbtree, x264's pictures differ from run to run, and a tiny model's close answers with them."""
    frames = [*clips.busy(12), *clips.still(12, seed=99)]
    return clips.write(tmp_path_factory.mktemp("clips") / "busy.mp4", frames, options={"mbtree": "0"})


@pytest.fixture
def run(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["salicache", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        out, err = capsys.readouterr()
        return end.value.code, json.loads(out) if "--json" in arguments and out else out, err

    return call


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in models.FAMILIES}
    for family, folder in folders.items():
        for part in models.build(family):
            part.save_pretrained(folder)
    return folders


def test_prune(run, clip):
    status, figures, _ = run("prune", clip, "--frames", 8, "--json")
    assert status == 0
    assert (figures["frames"], figures["width"], figures["height"]) == (8, 160, 120)
    assert figures["timestamps_s"] == pytest.approx([0.1 + 0.3 * step for step in range(8)])
    assert [kept > 0 for kept in figures["kept_per_frame"]] == [True] * 5 + [False] * 3
    assert (figures["tokens_before"], figures["tokens_after"], sum(figures["kept_per_frame"])) == (1568, 392, 392)
    assert (figures["kv_bytes_before"], figures["kv_bytes_after"]) == (1569 * 57_344, 393 * 57_344)
    assert "1,568 -> 392" in run("prune", clip, "--frames", 8)[1]


def test_prune_fills_a_budget_and_names_the_least(run, clip):
    assert 2**23 - 57_344 < run("prune", clip, "--kv-budget", "8MiB", "--json")[1]["kv_bytes_after"] <= 2**23
    status, _, error = run("prune", clip, "--kv-budget", "1KiB")
    assert (status, "least that works is 114688 bytes" in error) == (2, True)
    assert run("prune", clip, "--kv-budget", 114688, "--json")[1]["tokens_after"] == 1


@pytest.mark.parametrize(("preset", "times"), [("near-lossless", 2.4), ("compact", 10), ("paper", 2.2)])
def test_presets_save_what_they_promise(run, tmp_path, preset, times):
    figures = run("prune", clips.write(tmp_path / "b.mp4", clips.busy(8)), "--preset", preset, "--json")[1]
    assert figures["kv_bytes_before"] / figures["kv_bytes_after"] >= times


@pytest.mark.parametrize("model", ["llava-next-video-7b", "llava-1.6-vicuna-7b"])
def test_overlays(run, clip, tmp_path, model):
    for name in ("sheet.png", "film.mp4", "film.gif", "film.webm"):
        assert run("prune", clip, "--frames", 4, "--model", model, "--overlay", tmp_path / name)[0] == 0
    assert [len(salicache.read_video(path).frames) for path in tmp_path.glob("film.*")] == [4, 4, 4]
    sheet = cv2.imread(str(tmp_path / "sheet.png")).astype(int)
    encoded, skipped = sheet[:240, :320], sheet[:240, -320:]
    assert (skipped[..., 0] == skipped[..., 2]).all()
    assert encoded[..., 0].mean() > encoded[..., 2].mean() + 20
    assert len(list(tmp_path.iterdir())) == 4


def test_bad_input_gets_one_message(run, clip, tmp_path):
    before = clip.read_bytes()
    for arguments, message in [
        (["prune", tmp_path / "gone.mp4"], "gone.mp4"),
        (["prune", clip, "--keep", 2], "keep is 2"),
        (["prune", clip, "--frames", 0], "--frames"),
        (["prune", clip, "--kv-budget", "big"], "--kv-budget"),
        (["prune", clip, "--model", "gpt"], "'gpt' is unknown"),
        (["prune", clip, "--overlay", clip], "the video itself"),
        (["prune", clip, "--overlay", tmp_path / "x.txt"], ".png"),
        (["prune", clip, "--overlay", tmp_path / f"{'x' * 300}.png"], "too long"),
        (["prune", clip, "--model", "x" * 300], "is unknown"),
        (["ask", clip, " "], "QUESTION is empty"),
        (["ask", clip, "why?", "--model", "smolvlm2-256m"], "HuggingFaceTB"),
        (["ask", clip, "why?", "--device", "abacus"], "'abacus' is not available"),
        (["eval", clip, tmp_path / "gone.mp4"], "gone.mp4"),
    ]:
        status, out, error = run(*arguments)
        assert (status, out, message in error) == (2, "", True), error
    assert clip.read_bytes() == before


def test_prune_needs_no_torch_and_ask_says_how_to_get_it(clip):
    def without_torch(*arguments):
        code = "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('salicache', run_name='__main__')"
        return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)

    assert without_torch("prune", clip).returncode == 0
    refusal = without_torch("ask", clip, "why?")
    assert refusal.returncode == 2
    assert refusal.stderr.splitlines()[-1].endswith('pip install ".[video]"')


@pytest.mark.parametrize("family", models.FAMILIES)
def test_ask_reads_the_cache_that_prune_predicts(run, clip, saved, family):
    options = ["--model", saved[family], "--frames", 6, "--json"]
    asked, planned = run("ask", clip, "why?", *options, "--max-new-tokens", 3)[1], run("prune", clip, *options)[1]
    assert asked["answer"]
    assert (asked["tokens_before"], asked["tokens_after"]) == (planned["tokens_before"], planned["tokens_after"])
    saving, predicted = (each["kv_bytes_before"] - each["kv_bytes_after"] for each in (asked, planned))
    assert saving == pytest.approx(predicted, abs=128 * (family == "smolvlm"))  # its label is a token shorter here
    picture = models.build(family)[1].image_token
    for question, message in ((f"what is {picture}?", f"holds {picture}"), ("caf\udce9?", "UTF-8")):
        status, _, error = run("ask", clip, question, *options)
        assert (status, message in error) == (2, True)


@pytest.mark.parametrize("family", models.FAMILIES)
def test_ask_draws_the_tokens_that_the_model_got(run, clip, saved, family, tmp_path, monkeypatch):
    captions, draw = [], overlay._caption
    monkeypatch.setattr(overlay, "_caption", lambda text, width: captions.append(text) or draw(text, width))
    options = ["--model", saved[family], "--frames", 3, "--max-new-tokens", 1, "--json"]
    figures = run("ask", clip, "why?", *options, "--overlay", tmp_path / "kept.png")[1]
    assert (tmp_path / "kept.png").stat().st_size
    drawn = [int(text.split()[2]) if text.endswith("kept") else 0 for text in captions[:-1]]
    span = salicache.model_geometry(saved[family]).frames_per_token
    assert drawn == [sum(figures["kept_per_frame"][at : at + span]) for at in range(0, 3, span)]
    assert sum(drawn) == figures["tokens_after"]


def test_eval_compares_at_equal_tokens(run, clip, saved):
    options = ["--model", saved["llava_onevision"], "--dtype", "float32", "--max-new-tokens", 8, "--json"]
    pruned = run("eval", clip, clip, *options, "--keep", 0.03, "--ablate", "--also", "near-lossless")[1]["methods"]
    lossless, blind = pruned.pop("preset:near-lossless"), pruned.pop("blind")
    assert {"salicache", "random", "frames", "evs", "vidcom2", "no-flow", "no-merging"} <= set(pruned)
    assert {f"no-{signal}" for signal, _ in salicache.Options().signals} <= set(pruned)
    assert {(method["visual_tokens"], method["kv_bytes"]) for method in pruned.values()} == {
        (3, pruned["evs"]["kv_bytes"])
    }
    assert pruned["no-positions"]["mean_kl"] != pruned["salicache"]["mean_kl"]
    assert blind["kv_bytes"] < pruned["salicache"]["kv_bytes"] < lossless["kv_bytes"]
    assert 0 < lossless["mean_kl"] < pruned["salicache"]["mean_kl"]
    whole = run("eval", clip, *options, "--keep", 1)[1]["methods"]["salicache"]
    assert [whole[key] for key in ("top1_agreement", "mean_kl", "exact_match", "bleu", "rouge_l")] == pytest.approx(
        [1, 0, 1, 100, 1], abs=1e-4
    )


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_eval_scores_a_file_of_questions(run, clip, saved, family):
    model, processor = models.build(family)
    inputs = salicache.prepare_inputs(model, processor, salicache.read_video(clip, 8), "what is this?")
    logits = model(**inputs).logits[0, -1]
    best, worst = sorted(["why", "then"], key=lambda word: -logits[processor.tokenizer.encode(word)[0]])
    asked = {"video": clip.name, "question": "what is this?", "choices": ["why", "then"], "kind": "easy"}
    rows = [asked | {"answer": best}, {"video": clip.name, "question": "why?", "answer": 7}, asked | {"answer": worst}]
    path = clip.with_name("questions.jsonl")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = ["--questions", path, "--model", saved[family], "--dtype", "float32", "--max-new-tokens", 2]
    figures = run("eval", *options, "--json")[1]
    assert [row["replies"]["unpruned"] for row in figures["questions"][::2]] == [best, best]
    assert figures["methods"]["unpruned"]["kinds"]["easy"]["accuracy"] == 0.5
    assert len({figures["methods"][name]["visual_tokens"] for name in ("salicache", "evs", "random", "frames")}) == 1
    assert "of unpruned" in run("eval", *options)[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no questions"),
        ("[]", "not an object"),
        ('\n{"video": "a.mp4"', "Line 2"),
        ('{"video": "a.mp4", "question": "why?"}', '"answer" is missing'),
        ('{"video": "a.mp4", "question": "why?", "answer": "x", "choices": ["y", "z"]}', "the right one among them"),
        ('{"video": "gone.mp4", "question": "why?", "answer": "x"}', "gone.mp4"),
    ],
)
def test_a_bad_file_of_questions_gets_one_message(run, tmp_path, text, message):
    (tmp_path / "q.jsonl").write_text(text)
    status, _, error = run("eval", "--questions", tmp_path / "q.jsonl")
    assert (status, message in error) == (2, True), error


def test_a_long_plan_drops_skipped_labels_and_passes_the_context_only_if_its_tokens_do(run, tmp_path):
    path = clips.write(tmp_path / "a.mp4", [*clips.still(119), clips.texture(5)])
    options = ["--model", "smolvlm2-256m", "--frames", 120, "--json"]
    figures = run("prune", path, *options)[1]
    assert (figures["frames_encoded"], figures["marker_tokens"], figures["warnings"]) == (2, 26, [])
    _, figures, error = run("prune", path, *options, "--keep", 1)
    assert figures["warnings"] == ["past_context"] and "9,240 positions" in error


def test_auto_takes_the_frames_that_fit_and_a_small_budget_suggests_it(run, tmp_path, saved):
    path = clips.write(tmp_path / "a.mp4", clips.busy(60), range(60))
    options = ["--model", "smolvlm2-256m", "--kv-budget", "1MiB", "--json"]
    status, _, error = run("prune", path, *options)
    assert (status, "--frames auto" in error) == (2, True)
    figures = run("prune", path, *options, "--frames", "auto")[1]
    # 45 tokens, at 13 markers and a tenth of 64 tokens a frame.
    assert (figures["frames"], figures["kv_bytes_after"]) == (2, 45 * 23040)
    options = ["--model", saved["smolvlm"], "--token-budget", 300, "--max-new-tokens", 2, "--json"]
    assert run("ask", path, "why?", *options, "--frames", "auto")[1]["frames"] == 15
    assert run("prune", path, "--frames", "many")[0] == run("eval", path, "--frames", "auto")[0] == 2


def test_limits_ranges_and_fps(run, clip):
    status, _, error = run("prune", clip, "--max-duration", 1)
    assert (status, "raise --max-duration, or read a part with --start" in error) == (2, True)
    figures = run("prune", clip, "--max-duration", 1, "--start", "0:01", "--end", 2, "--frames", 2, "--json")[1]
    assert figures["timestamps_s"] == [1.2, 1.7]
    assert "has its own clock" in run("prune", clip, "--fps", 2)[2]
    assert "is not a time" in run("prune", clip, "--start", "1:99")[2]


@pytest.mark.parametrize(("sample", "warnings"), [("even", ["samples_sparse"]), ("change", [])])
def test_sparse_samples_are_a_warning_in_json(run, tmp_path, sample, warnings):
    path = clips.write(tmp_path / "a.mp4", clips.busy(12), range(12))
    assert run("prune", path, "--frames", 4, "--sample", sample, "--json")[1]["warnings"] == warnings


def test_a_partial_tower_for_qwen_is_refused_before_the_weights_are_read(run, clip):
    status, _, error = run("ask", clip, "what", "--model", "qwen3-vl-8b", "--partial-tower")
    assert (status, "partial_tower works with" in error, "Loading" in error) == (2, True, False)


@pytest.mark.parametrize("family", ["llava_next_video", "qwen3_vl"])
def test_evals_answers_are_those_of_generate(run, clip, saved, family):
    model, processor = models.build(family)
    options = ["--model", saved[family], "--dtype", "float32", "--max-new-tokens", 8, "--json"]
    answers, video = run("eval", clip, *options)[1]["clips"][0]["methods"], salicache.read_video(clip, 8)
    for name, shown, keep in (("unpruned", video, 1), ("salicache", video, 0.25), ("blind", None, 1)):
        inputs = salicache.prepare_inputs(model, processor, shown, "Describe this video.")
        with salicache.pruning(model, keep), torch.no_grad():
            tokens = model.generate(**inputs, max_new_tokens=8, suppress_tokens=[])[0, inputs["input_ids"].shape[1] :]
        assert answers[name]["answer"] == processor.decode(tokens, skip_special_tokens=True).strip()
