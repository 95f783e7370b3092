"""Writes run and sweep directories with given answers, without training."""

import json

from robustqa_jax.data.example import Answer, Example
from robustqa_jax.data.formats.writers import write_squad
from robustqa_jax.evaluation.metrics import score_predictions
from robustqa_jax.evaluation.predictions import write_predictions


def build_examples(count=40, domains=("mills", "ports"), question="Who built it?", tail=""):
    """Each question has its own passage. The first quarter are in the first domain."""
    return [
        Example(
            id=f"q{index}",
            domain=domains[0 if index < count // 4 else -1],
            question=question,
            context=f"Ana Roy built number {index} for Bo.{tail}",
            answers=("Ana Roy",),
            spans=((0, 7),),
        )
        for index in range(count)
    ]


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), encoding="utf-8")


def write_run(
    directory,
    correct,
    *,
    correct_before=range(10),
    examples=None,
    seed=0,
    wrong_span=(8, 13),
    **results,
):
    """Writes a finished run that is correct on the question indices `correct`, and on no others."""
    examples = examples or build_examples()
    write_json(directory / "config.json", {"seed": seed})
    write_squad(examples, directory / "predictions" / "val_questions.json")
    scores = {}
    for name, indices in ("val", correct), ("val_before", correct_before):
        rows = []
        for index, example in enumerate(examples):
            start, end = example.spans[0] if index in indices else wrong_span
            rows.append((example.id, [Answer(example.context[start:end], start, end, 0.5)]))
        write_predictions(rows, directory / "predictions" / f"{name}.jsonl")
        scores[name] = score_predictions(examples, {id: answers[0].answer for id, answers in rows})
    defaults = {"seconds": 12.0, "train_seconds": 10.0, "windows": 640, "selected_on": None}
    defaults |= {"model": "tiny", "data": "sample", "before": scores["val_before"]}
    write_json(directory / "results.json", scores["val"] | defaults | results)
    lines = [
        {"stage": "meta", "loss": 3.0, "epoch": 0.0, "inner_losses": [4.0 + seed, 2.0]},
        {"stage": "meta", "loss": 2.0, "epoch": 0.6, "inner_losses": [2.0 + seed, 2.0]},
        {"stage": "meta", "loss": 1.5, "epoch": 1.2, "inner_losses": [2.0, 1.0]},
        {"stage": "finetune", "loss": 1.0 + seed, "epoch": 0.0},
        {"stage": "finetune", "loss": 0.5, "epoch": 0.5, "f1": 50.0, "em": 40.0},
    ]
    text = "".join(json.dumps({"step": index} | line) + "\n" for index, line in enumerate(lines, 1))
    (directory / "metrics.jsonl").write_text(text)
    return directory


def write_sweep(directory, runs):
    """Each run is (values, seed, outcome): `write_run`'s options, "diverged" or "unfinished"."""
    entries = []
    for index, (values, seed, outcome) in enumerate(runs):
        entries.append({"values": values, "seed": seed, "workdir": f"run{index}"})
        if outcome == "diverged":
            write_json(directory / f"run{index}" / "diverged.json", {"message": "NaN at step 2."})
        elif outcome != "unfinished":
            write_run(directory / f"run{index}", seed=seed, **outcome)
    write_json(directory / "sweep.json", {"fields": list(runs[0][0]), "runs": entries})
    return directory
