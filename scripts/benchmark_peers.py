"""Benchmarks Hugging Face's PyTorch DistilBERT on the same windows.

The `starter` peer runs as the papers did: float32, eager attention with dropout, and rows padded to
the maximum length. The `tuned` peer has this package's precision, dropout and frozen layers, SDPA
and fused AdamW. On a CPU it splits a batch into length-sorted groups, each padded to its longest
window. On a GPU it pads a batch to a multiple of 64, compiles the loss with `torch.compile`, and
replays the forward pass, the backward pass and the optimizer as one CUDA graph.
"""

import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers

from scripts.benchmark_work import (
    Batch,
    PredictionWorkload,
    TrainingWorkload,
    measure_median_seconds,
)

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
_CPU_GROUP_TOKENS = 1536

type Inputs = dict[str, torch.Tensor]

transformers.logging.disable_progress_bar()


def _pad_batch(batch: Batch, length: int) -> Inputs:
    mask = np.arange(length) < np.array([[len(window.tokens)] for window in batch])
    tokens = np.zeros(mask.shape, np.int64)
    tokens[mask] = np.concatenate([window.tokens for window in batch])
    arrays = {
        "input_ids": tokens,
        "attention_mask": mask,
        "start_positions": np.array([window.start for window in batch]),
        "end_positions": np.array([window.end for window in batch]),
    }
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if not HAS_GPU:
        return tensors
    return {name: t.pin_memory().to(DEVICE, non_blocking=True) for name, t in tensors.items()}


def _group_by_length(batch: Batch, gpu_rows: int) -> Iterator[Inputs]:
    remaining = sorted(batch, key=lambda window: -len(window.tokens))
    while remaining:
        length = len(remaining[0].tokens)
        rows = gpu_rows if HAS_GPU else max(_CPU_GROUP_TOKENS // length, 1)
        yield _pad_batch(remaining[:rows], math.ceil(length / 64) * 64 if HAS_GPU else length)
        remaining = remaining[rows:]


def _load_model(directory: str, **settings: Any) -> Any:
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(directory, **settings)
    return model.to(DEVICE)  # type: ignore[arg-type]


def _compute_loss(model: Any, inputs: Inputs) -> torch.Tensor:
    """Hugging Face's loss, with padding excluded from the softmax as in this package."""
    mask = inputs["attention_mask"]
    output = model(input_ids=inputs["input_ids"], attention_mask=mask)
    endpoints = (output.start_logits, "start_positions"), (output.end_logits, "end_positions")
    start, end = (
        torch.nn.functional.cross_entropy(logits.float().masked_fill(~mask, -1e30), inputs[labels])
        for logits, labels in endpoints
    )
    return (start + end) / 2


def _synchronize() -> None:
    if HAS_GPU:
        torch.cuda.synchronize()


class CudaGraphFunction:
    """Replays `function([inputs])` from one CUDA graph per input shape.

    A capture first runs `function` three times, so its side effects must be reset afterwards.
    """

    def __init__(self, function: Callable[[list[Inputs]], None]):
        self._function = function
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Inputs]] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, groups: list[Inputs]) -> None:
        (inputs,) = groups
        shape = inputs["input_ids"].shape
        if shape not in self._graphs:
            self._graphs[shape] = self._capture_graph(inputs), inputs
        graph, static_inputs = self._graphs[shape]
        for name, tensor in inputs.items():
            static_inputs[name].copy_(tensor)
        graph.replay()

    def _capture_graph(self, inputs: Inputs) -> torch.cuda.CUDAGraph:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        _synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):
                self._function([inputs])
        _synchronize()
        with torch.cuda.graph(graph, self._pool, stream):
            self._function([inputs])
        return graph


class PeerTrainer:
    def __init__(self, workload: TrainingWorkload, tuned: bool):
        self._workload, self._tuned, self._meta = workload, tuned, workload.config["meta"]
        rates = workload.config["model"]
        self.model = _load_model(
            workload.model_directory,
            attn_implementation="sdpa" if tuned else "eager",
            dropout=rates["dropout"],
            qa_dropout=rates["dropout"],
            attention_dropout=rates["attention_dropout"] if tuned else 0.1,
        ).train()
        if tuned and workload.frozen_layers:
            encoder = self.model.distilbert
            for module in (
                encoder.embeddings,
                *encoder.transformer.layer[: workload.frozen_layers],
            ):
                module.requires_grad_(False).eval()
        self._phi = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._initial = [weight.detach().clone() for weight in self._phi]
        self._theta = [weight.clone() for weight in self._initial]
        self._mean = [torch.zeros_like(weight) for weight in self._initial]
        self._inner = self._create_adamw(self._phi, self._meta["inner_lr"])
        self._outer = self._create_adamw(self._theta, self._meta["outer_lr"])
        self._loss_function: Callable = functools.partial(_compute_loss, self.model)
        self._step_function: Callable = self._apply_inner_step
        self._query_function: Callable = self._accumulate_query_gradient
        if tuned and HAS_GPU:
            self._loss_function = torch.compile(self._loss_function, dynamic=False)
            self._step_function = CudaGraphFunction(self._step_function)
            self._query_function = CudaGraphFunction(self._query_function)

    @torch.no_grad()
    def reset_state(self) -> None:
        """Resets in place, since CUDA graphs store the tensors' addresses."""
        for weights in (self._theta, self._phi):
            torch._foreach_copy_(weights, self._initial)
        self._reset_optimizer(self._inner)
        self._reset_optimizer(self._outer)

    def _create_adamw(self, weights: list[torch.Tensor], rate: float) -> torch.optim.Optimizer:
        options = {"fused": self._tuned, "capturable": self._tuned and HAS_GPU}
        return torch.optim.AdamW(weights, rate, eps=1e-6, weight_decay=0, **options)  # type: ignore[arg-type]

    @staticmethod
    def _reset_optimizer(optimizer: torch.optim.Optimizer) -> None:
        if tensors := [tensor for state in optimizer.state.values() for tensor in state.values()]:
            torch._foreach_zero_(tensors)

    def _prepare_groups(self, batch: Batch) -> list[Inputs]:
        if self._tuned:
            return list(_group_by_length(batch, len(batch)))
        return [_pad_batch(batch, self._workload.config["windows"]["length"])]

    def _compute_gradient(self, groups: list[Inputs]) -> None:
        self.model.zero_grad()
        batch_size = sum(len(inputs["input_ids"]) for inputs in groups)
        bfloat16 = self._tuned and self._workload.bfloat16
        for inputs in groups:
            with torch.autocast(DEVICE, torch.bfloat16, bfloat16, cache_enabled=not HAS_GPU):
                loss = self._loss_function(inputs)
            (loss * (len(inputs["input_ids"]) / batch_size)).backward()

    def _apply_inner_step(self, groups: list[Inputs]) -> None:
        self._compute_gradient(groups)
        self._inner.step()

    def _accumulate_query_gradient(self, groups: list[Inputs]) -> None:
        self._compute_gradient(groups)
        gradients: Any = [weight.grad for weight in self._phi]
        torch._foreach_add_(self._mean, gradients, alpha=1 / self._meta["tasks"])

    def run_step(self, tasks: list[list[Batch]]) -> None:
        if self._meta["learner"] == "multitask":
            self._step_function(self._prepare_groups(tasks[0][0]))
            return
        is_fomaml = self._meta["learner"] == "fomaml"
        phi = [weight.detach() for weight in self._phi]
        torch._foreach_zero_(self._mean)
        for task in tasks:
            torch._foreach_copy_(phi, self._theta)
            self._reset_optimizer(self._inner)
            for batch in task[:-1] if is_fomaml else task:
                self._step_function(self._prepare_groups(batch))
            if is_fomaml:
                self._query_function(self._prepare_groups(task[-1]))
            else:
                torch._foreach_add_(self._mean, phi, alpha=1 / len(tasks))
        if is_fomaml:
            for weight, gradient in zip(self._theta, self._mean, strict=True):
                weight.grad = gradient
            self._outer.step()
        else:
            torch._foreach_lerp_(self._theta, self._mean, self._meta["outer_lr"])
        torch._foreach_copy_(phi, self._theta)


def benchmark_training(workload: TrainingWorkload, peer: str) -> dict[str, Any]:
    trainer = PeerTrainer(workload, tuned=peer == "tuned")
    # A GPU must compile and capture every shape before the timer starts.
    warm_up = workload.steps if HAS_GPU else [[[batch[:1] for batch in workload.steps[0][0][:2]]]]
    warm_up_time = time.perf_counter()
    for tasks in warm_up:
        trainer.run_step(tasks)
    trainer.reset_state()
    _synchronize()
    start_time = time.perf_counter()
    for tasks in workload.steps:
        trainer.run_step(tasks)
    _synchronize()
    total_seconds = time.perf_counter() - start_time
    with torch.no_grad():
        probe = _pad_batch(workload.probe, workload.config["windows"]["length"])
        loss = _compute_loss(trainer.model.eval(), probe)
    return {
        "seconds": total_seconds / len(workload.steps),
        "compile_seconds": max(start_time - warm_up_time - total_seconds, 0) if HAS_GPU else 0.0,
        "loss": loss.item(),
        "peak_bytes": torch.cuda.max_memory_allocated() if HAS_GPU else None,
    }


def benchmark_prediction(workload: PredictionWorkload, repeats: int) -> dict[str, Any]:
    dtype = torch.bfloat16 if workload.bfloat16 else torch.float32
    model = _load_model(workload.model_directory, attn_implementation="sdpa", dtype=dtype).eval()

    @torch.inference_mode()
    def run_forward(batch: Batch) -> None:
        for inputs in _group_by_length(batch, 64):
            model(inputs["input_ids"], attention_mask=inputs["attention_mask"])
        _synchronize()

    seconds = {}
    for name, batch in workload.batches.items():
        run_forward(batch if HAS_GPU else batch[:8])
        function = functools.partial(run_forward, batch)
        seconds[name] = measure_median_seconds(function, repeats if len(batch) > 1 else 20)
    return {"seconds": seconds}
