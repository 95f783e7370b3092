"""Seeded passages with a realistic word distribution, and edited copies of them."""

import dataclasses
import random
import string

from robustqa_jax.data import eda
from robustqa_jax.data.example import Example

_FUNCTION_WORDS = ["the", "of", "and", "in", "to", "a", "was", "for"]


def generate_text(rng, word_count):
    return " ".join(
        rng.choice(_FUNCTION_WORDS)
        if rng.random() < 0.4
        else "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 11)))
        for _ in range(word_count)
    )


def generate_examples(passage_count, *, word_count=60, questions_per_passage=1, seed=0):
    rng, examples = random.Random(seed), []
    for passage in range(passage_count):
        context = generate_text(rng, word_count)
        words = context.split()
        for question in range(questions_per_passage):
            answer = " ".join(words[3 * question : 3 * question + 3])
            start = context.index(answer)
            name, spans = f"s{seed}p{passage}q{question}", ((start, start + len(answer)),)
            examples.append(Example(name, "d", f"Field {question}?", context, (answer,), spans))
    return examples


def augment_examples(examples, **options):
    return eda.augment(examples, thesaurus=lambda word: [word[::-1], word + "x"], **options)


def replace_contexts(examples, edit):
    """Returns examples that share nothing with the originals except an edited passage."""
    return [
        Example(f"new-{index}", "d", "Another question?", edit(example.context))
        for index, example in enumerate(examples)
    ]


def remove_provenance(examples):
    """Returns the examples as after an export that renumbers them."""
    return [
        Example(f"row{index}", *dataclasses.astuple(example)[1:6])
        for index, example in enumerate(examples)
    ]
