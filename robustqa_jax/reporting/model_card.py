"""The README.md of a saved model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from robustqa_jax.version import __version__


def _escape_markdown(value: object) -> str:
    return "".join(
        char if char.isalnum() or char in " ./-" else f"&#{ord(char)};" for char in str(value)
    )


def format_model_card(
    results: Mapping[str, Any], settings: Mapping[str, Any], domains: Sequence[str]
) -> str:
    """`domains` are those whose scores in `results` belong to this model."""
    name = results["model"]
    # Cards are shared, so they omit local paths.
    model_name = Path(name).name if Path(name).exists() else name
    stages = ", ".join(
        f"{_escape_markdown(stage['name'])} ({stage['steps']} steps)" for stage in results["stages"]
    )
    lines = [
        "---\npipeline_tag: question-answering\nlibrary_name: transformers\n---\n",
        "# Extractive question answering\n",
        f"Derived from {_escape_markdown(model_name)} by robustqa_jax {__version__}. Training: "
        f"{stages or 'none'}. The starting model's licence and limits still apply.\n",
    ]
    if "adapt" in results:
        lines.append(results["adapt"]["verdict"] + "\n")
    scored_domains = [domain for domain in domains if domain in results["domains"]]
    if not scored_domains:
        lines.append("This model was not scored separately.")
    else:
        split = results["selected_on"]
        lines.append(f"Scores were selected on {split}.\n" if split else "Scores are on val.\n")
        lines += ["| Domain | Questions | F1 before | F1 | EM |", "|---|---|---|---|---|"]
    for domain in scored_domains:
        after, before = results["domains"][domain], results["before"]["domains"][domain]
        numbers = " | ".join(f"{number:.1f}" for number in (before["f1"], after["f1"], after["em"]))
        lines.append(f"| {_escape_markdown(domain)} | {after['questions']} | {numbers} |")
    if len(scored_domains) > 1:
        after, before = results, results["before"]
    if scored_domains and "abstention_rate" in after:
        lines.append(_format_abstention(after, before))
    lines += [
        "\n```python\nimport robustqa_jax\n",
        'robustqa_jax.load("DIRECTORY").answer(question, context)\n```\n',
        "It answers with these settings, stored in `config.json`. Hugging Face's "
        "`AutoModelForQuestionAnswering` loads the weights, but has its own decoder.\n",
        *(f"- `{field}`: {value}" for field, value in settings.items()),
        "\n`training_record.json` contains hashes of the training passages, so that later runs "
        "do not score this model on them.",
    ]
    return "\n".join(lines) + "\n"


def _format_abstention(after: Mapping[str, Any], before: Mapping[str, Any]) -> str:
    rate, rate_before = after["abstention_rate"], before["abstention_rate"]
    text = f"\nAbstention rate: {rate:.0%} ({rate_before:.0%} before)."
    if after["has_answer"]["questions"]:
        f1, f1_before = after["has_answer"]["f1"], before["has_answer"]["f1"]
        text += f" F1 on answerable questions: {f1:.1f} ({f1_before:.1f} before)."
    return text
