"""Translates an `Experiment` into stages and trainers."""

import dataclasses
import math

import numpy as np
from ml_collections import FrozenConfigDict

from robustqa_jax.config import STAGES, is_stage_enabled
from robustqa_jax.data.episodes import EpisodeConfig, Episodes
from robustqa_jax.errors import UserError
from robustqa_jax.experiment.setup import Experiment
from robustqa_jax.meta.learners import Hyperparameters, LearnerConfig
from robustqa_jax.model.encoder import Weights
from robustqa_jax.training.stage import Stage
from robustqa_jax.training.trainer import Trainer, TrainerConfig, TrainingData

_EPISODE_FIELDS = (
    "batch_size",
    "tasks",
    "inner_steps",
    "split",
    "sampling",
    "held_out",
    "round_tasks",
)


def plan_stages(experiment: Experiment) -> list[Stage]:
    config, stages = experiment.config, []
    if is_stage_enabled(config, "base") and experiment.source:
        stages.append(build_stage(experiment, "base"))
    if is_stage_enabled(config, "meta"):
        stages.append(build_stage(experiment, "meta", config.meta.learner))
    if is_stage_enabled(config, "finetune") and config.finetune.per_domain:
        pool = experiment.get_pool(experiment.target, "finetune", config.seed)
        domains = pool.group_by_domain(experiment.label_indices)
        stages += [build_stage(experiment, "finetune", domain=domain) for domain in domains]
    elif is_stage_enabled(config, "finetune"):
        stages.append(build_stage(experiment, "finetune"))
    return stages


def build_stage(
    experiment: Experiment,
    name: str,
    learner: str = "multitask",
    label_indices: np.ndarray | None = None,
    domain: str | None = None,
) -> Stage:
    """The stage of the config section `name`.

    Args:
        label_indices: The target examples to train on; by default `experiment.label_indices`.
        domain: Restricts a `multitask` stage to one domain.
    """
    config, section, source = experiment.config, experiment.config[name], experiment.source
    on_source = name == "base" or (name == "meta" and section.data == "source")
    splits = source if source and on_source else experiment.target
    seed = config.base.seed if name == "base" else config.seed
    pool, replay = experiment.get_pool(splits, name, seed), 0.0
    if name == "meta" and section.replay and source and not on_source:
        pool, replay = (
            experiment.cache.add_replay(pool, experiment.get_pool(source)),
            section.replay,
        )
    if label_indices is None and not on_source:
        label_indices = experiment.label_indices
    domains = pool.group_by_domain(label_indices)
    if not domains:
        raise UserError(f"No {splits.role} question of the {name} stage has a usable label.")
    if learner == "multitask":
        domains = {"all": domains[domain] if domain else np.concatenate(list(domains.values()))}
    episode_config, learner_config, hyperparameters = _configure_learner(experiment, name, learner)
    episodes = Episodes(
        domains,
        dataclasses.replace(episode_config, replay=replay),
        (seed, STAGES.index(name)),
        pool.get_replay_indices(),
    )
    # Meta-steps round down, as in the papers. Other stages round up, to cover every window.
    exact_steps = section.epochs * episodes.steps_per_epoch
    round_steps = math.floor if name == "meta" else math.ceil
    steps = section.steps or max(1, round_steps(round(exact_steps, 9)))
    is_linear = section.schedule == "linear"

    eval_examples = []
    if section.eval_every:
        val = splits.sample_val(config.data.val_per_domain) if on_source else experiment.val
        eval_examples = [example for example in val if domain in (None, example.domain)]
    if section.keep_best and on_source and not eval_examples:
        raise UserError(f"{name}.keep_best=true requires a val split in --source.")
    return Stage(
        name=name if domain is None else f"{name}-{domain}",
        pool=pool,
        episodes=episodes,
        steps=steps,
        learner=learner_config,
        hyperparameters=hyperparameters,
        schedule_steps=steps if is_linear else 0,
        step_fraction=min(exact_steps, 1.0) if is_linear and not section.steps else 1.0,
        eval_every=section.eval_every if eval_examples else 0,
        keep_best=section.keep_best and bool(eval_examples),
        eval_examples=eval_examples,
        on_source=on_source,
        domain=domain,
    )


def _configure_learner(
    experiment: Experiment, name: str, learner: str
) -> tuple[EpisodeConfig, LearnerConfig, Hyperparameters]:
    config: FrozenConfigDict = experiment.config
    section, adamw = config[name], (config.adamw.epsilon, config.adamw.weight_decay)
    if learner == "multitask":  # No inner loop: the outer optimizer does the training.
        learning_rate = section.inner_lr if name == "meta" else section.lr
        return (
            EpisodeConfig(section.batch_size),
            LearnerConfig(learner, outer_optimizer=section.get("inner_optimizer", "adamw")),
            Hyperparameters(0.0, learning_rate, 0, *adamw),
        )
    outer = section
    if learner != section.learner:  # An `adapt` candidate, with its own learner's defaults.
        outer = experiment.layers.with_overrides({"meta.learner": learner}).resolve().meta
    query = learner == "fomaml" or section.split != "domains"
    episode_fields = {field: section[field] for field in _EPISODE_FIELDS}
    average_state = section.inner_state == "average"
    return (
        EpisodeConfig(**episode_fields, query=query, repeated=section.feed == "repeated"),
        LearnerConfig(
            learner, section.inner_optimizer, outer.outer_optimizer, average_state, query
        ),
        Hyperparameters(section.inner_lr, outer.outer_lr, section.inner_steps, *adamw),
    )


def create_trainer(experiment: Experiment, stage: Stage, weights: Weights) -> Trainer:
    """Computes the stage's frozen-layer outputs and soft labels, and binds them to a trainer."""
    config, forward, windows = experiment.config, experiment.forward, stage.pool.windows
    trainer_config = TrainerConfig(
        architecture=forward.architecture,
        compute=dataclasses.replace(
            forward.compute,
            dropout=config.model.dropout,
            attention_dropout=config.model.attention_dropout,
        ),
        learner=stage.learner,
        length=forward.length,
        frozen_layers=forward.frozen_layers,
        robustness=0.0 if stage.on_source else config.loss.robustness,
        chunk_tasks=config.device.chunk_tasks,
        microbatch_rows=config.device.microbatch_rows,
        max_inner_steps=experiment.cache.max_inner_steps,
        # Weight decay changes unused embeddings, and with EDA the used ones depend on the seed.
        prune_vocabulary=not (config.adamw.weight_decay or stage.pool.is_augmented),
    )
    episode = stage.episodes.config
    passes = stage.steps * episode.tasks * episode.inner_steps * episode.batch_size / len(windows)
    evaluator = experiment.starting_evaluator
    frozen_states = evaluator.frozen_states.get_or_compute(evaluator, windows, passes)
    data = TrainingData(
        windows, stage.episodes, frozen_states, _compute_soft_labels(experiment, stage)
    )
    return Trainer(trainer_config, data, weights)


def _compute_soft_labels(experiment: Experiment, stage: Stage) -> np.ndarray | None:
    if experiment.teacher is None or stage.on_source:
        return None
    pool = stage.pool
    window_indices = np.concatenate(list(pool.group_by_domain(experiment.label_indices).values()))
    soft_labels = experiment.teacher.compute_soft_labels(
        experiment.tokenize(pool.examples), np.unique(pool.windows.example_indices[window_indices])
    )
    return soft_labels * np.float32(experiment.config.distill.weight)
