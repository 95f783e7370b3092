"""The sizes and checkpoint weight names of DistilBERT, BERT and RoBERTa."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from robustqa_jax.errors import UserError

HEAD_CLASSES = {
    "distilbert": "DistilBertForQuestionAnswering",
    "bert": "BertForQuestionAnswering",
    "roberta": "RobertaForQuestionAnswering",
}

# Each module of a layer, and the checkpoint modules that are concatenated to form it.
_DISTILBERT_LAYER = {
    "qkv": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    "output_projection": ("attention.out_lin",),
    "attention_norm": ("sa_layer_norm",),
    "mlp_in": ("ffn.lin1",),
    "mlp_out": ("ffn.lin2",),
    "output_norm": ("output_layer_norm",),
}
_BERT_LAYER = {
    "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
    "output_projection": ("attention.output.dense",),
    "attention_norm": ("attention.output.LayerNorm",),
    "mlp_in": ("intermediate.dense",),
    "mlp_out": ("output.dense",),
    "output_norm": ("output.LayerNorm",),
}
_EMBEDDINGS = {
    "words": "word_embeddings",
    "positions": "position_embeddings",
    "types": "token_type_embeddings",
    "norm": "LayerNorm",
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The sizes of an encoder, and the settings in which the model families differ."""

    family: str
    vocab_size: int
    max_positions: int
    hidden_size: int
    intermediate_size: int
    layer_count: int
    head_count: int
    token_types: int = 0
    first_position: int = 0  # RoBERTa counts positions from just after its padding id.
    norm_epsilon: float = 1e-12

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        """Parses a Hugging Face `config.json`, and rejects settings that are not implemented."""
        family = config.get("model_type")
        if family not in HEAD_CLASSES:
            raise UserError(f"its architecture is {family!r}; use {', '.join(HEAD_CLASSES)}")
        supported = {
            "activation": "gelu",
            "hidden_act": "gelu",
            "position_embedding_type": "absolute",
            "is_decoder": False,
        }
        for field, value in supported.items():
            if config.get(field, value) != value:
                raise UserError(f"its {field} is {config[field]!r}; only {value!r} is supported")
        shared = (family, config["vocab_size"], config["max_position_embeddings"])
        if family == "distilbert":
            sizes = ("dim", "hidden_dim", "n_layers", "n_heads")
            return cls(*shared, *(config[size] for size in sizes))
        sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        return cls(  # type: ignore[misc]
            *shared,
            *(config[size] for size in sizes),
            token_types=config.get("type_vocab_size", 2),
            first_position=config.get("pad_token_id", 1) + 1 if family == "roberta" else 0,
            norm_epsilon=config.get("layer_norm_eps", 1e-12),
        )

    def check_length(self, length: int) -> None:
        max_length = self.max_positions - self.first_position
        if length > max_length:
            raise UserError(
                f"windows.length is {length}, but the model reads at most {max_length} tokens."
            )

    @property
    def is_distilbert(self) -> bool:
        return self.family == "distilbert"

    def get_checkpoint_names(self, name: str) -> tuple[str, ...]:
        """Returns the checkpoint tensor names of a weight, such as `layers.0.qkv.kernel`."""
        *path, leaf = name.split(".")
        suffix = "bias" if leaf == "bias" else "weight"
        if path[0] == "head":
            return (f"qa_outputs.{suffix}",)
        if path[0] == "embeddings":
            return (f"{self.family}.embeddings.{_EMBEDDINGS[path[1]]}.{suffix}",)
        stack, parts = (
            ("transformer", _DISTILBERT_LAYER) if self.is_distilbert else ("encoder", _BERT_LAYER)
        )
        layer = f"{self.family}.{stack}.layer.{path[1]}"
        return tuple(f"{layer}.{module}.{suffix}" for module in parts[path[2]])
