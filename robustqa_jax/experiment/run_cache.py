"""The memory cache that the runs of one process share."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Hashable, Sequence

from robustqa_jax.data.example import Example
from robustqa_jax.data.pool import add_replay
from robustqa_jax.data.windows import WindowConfig
from robustqa_jax.experiment import corpus
from robustqa_jax.experiment.starting_model import StartingModel, load_starting_model
from robustqa_jax.inference.evaluator import Evaluator, FrozenStateCache
from robustqa_jax.inference.forward import ForwardPass
from robustqa_jax.inference.predictor import TokenizedExamples
from robustqa_jax.model.encoder import Weights
from robustqa_jax.runtime import sharding
from robustqa_jax.storage import cache
from robustqa_jax.training.distillation import Teacher
from robustqa_jax.training.stage import StepMetrics

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainedStage:
    """A finished stage. `key` identifies all of its inputs."""

    key: Hashable
    evaluator: Evaluator
    metrics: Sequence[StepMetrics]


class RunCache:
    """Memoized loaders, each keyed on its own arguments.

    Attributes:
        max_inner_steps: The maximum over the runs, so that they can share one compiled step.
        latest_stages: By stage name. Only the latest is kept, because each contains a model.
    """

    def __init__(self, run_count: int = 1, max_inner_steps: int = 0):
        self.max_inner_steps = max_inner_steps
        self.latest_stages: dict[str, TrainedStage] = {}
        self.read_splits = functools.cache(corpus.read_splits)
        self.exclude_scored_passages = functools.cache(corpus.exclude_scored_passages)
        self.build_pool = functools.cache(corpus.build_pool)
        self.add_replay = functools.cache(add_replay)
        self.download_papers_data = functools.cache(_download_papers_data)
        self.load_model = functools.cache(load_starting_model)
        self.load_teacher = functools.cache(Teacher)
        self.tokenize = functools.cache(_tokenize_examples)
        self.log_once = functools.cache(functools.partial(logger.info, "%s"))
        self.get_starting_evaluator = functools.cache(
            functools.partial(
                _create_evaluator, functools.cache(_transfer_weights), FrozenStateCache(run_count)
            )
        )


def _download_papers_data() -> tuple[str, str]:
    from robustqa_jax.data.sources.download import download_papers_data

    target, source = download_papers_data()
    return str(target), str(source)


def _tokenize_examples(
    examples: tuple[Example, ...], model: StartingModel, config: WindowConfig
) -> TokenizedExamples:
    return TokenizedExamples.from_examples(examples, model.tokenizer, config)


def _transfer_weights(model: StartingModel, head_seed: int) -> Weights:
    weights = model.pretrained.get_initial_weights(head_seed)
    return sharding.replicate(weights, sharding.get_global_mesh())


def _create_evaluator(
    get_weights: Callable[[StartingModel, int], Weights],
    frozen_states: FrozenStateCache,
    model: StartingModel,
    head_seed: int,
    forward: ForwardPass,
    cache_gib: float,
) -> Evaluator:
    key = cache.make_key(model.content_hash, head_seed, forward.compute)
    return Evaluator(forward, get_weights(model, head_seed), key, frozen_states, cache_gib * 2**30)
