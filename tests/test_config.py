import copy
import pickle

import pytest

import robustqa_jax
from robustqa_jax.config import LayeredConfig, validate_config
from tests.conftest import build_config


def resolve_config(config, model_settings=None):
    return LayeredConfig.from_config(config).resolve(model_settings)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda config: pickle.loads(pickle.dumps(config))]
)
def test_explicit_default_value_overrides_a_saved_setting(clone):
    saved = {"decode.max_answer_tokens": 50, "decode.reread_tokens": 99, "decode.abstain": True}
    config = robustqa_jax.get_config("adapt")
    decode = resolve_config(clone(config), saved).decode
    assert (decode.max_answer_tokens, decode.reread_tokens, decode.abstain) == (50, 150, True)
    config.decode.max_answer_tokens, config.decode.reread_tokens = 30, 0
    decode = resolve_config(clone(config), saved).decode
    assert (decode.max_answer_tokens, decode.reread_tokens, decode.abstain) == (30, 0, True)


def test_fields_of_a_user_config_file_are_explicit(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from robustqa_jax.defaults import make_config\n"
        "def get_config(): return make_config({'decode.max_answer_tokens': 30})"
    )
    layers = LayeredConfig.from_config(robustqa_jax.get_config(str(tmp_path / "mine.py")))
    assert layers == LayeredConfig(overrides={"decode.max_answer_tokens": 30})


@pytest.mark.parametrize(
    ("preset", "overrides", "expected"),
    [
        ("reptile", {}, ("sgd", 1.0)),
        ("fomaml", {}, ("adamw", 1e-5)),
        ("reptile", {"meta.learner": "fomaml"}, ("adamw", 1e-5)),
        ("fomaml", {"meta.learner": "reptile"}, ("sgd", 1.0)),
        ("reptile", {"meta.learner": "fomaml", "meta.outer_lr": 1.0}, ("adamw", 1.0)),
        ("reptile_indomain", {"meta.learner": "reptile"}, ("adamw", 3e-5)),
        ("reptile_indomain", {"meta.learner": "fomaml"}, ("adamw", 1e-5)),
    ],
)
def test_outer_settings_follow_the_learner(preset, overrides, expected):
    meta = resolve_config(build_config(preset, overrides)).meta
    assert (meta.outer_optimizer, meta.outer_lr) == expected


@pytest.mark.parametrize("field", ["length_penalty", "max_windows"])
@pytest.mark.parametrize("value", [0, 4])
def test_explicit_value_disables_fitting_but_not_in_a_complete_config(field, value):
    config = resolve_config(build_config("adapt", {f"decode.{field}": value}))
    assert not config.decode[f"fit_{field}"]
    assert resolve_config(robustqa_jax.get_config("adapt").to_dict()).decode[f"fit_{field}"]


def test_validation_does_not_load_wordnet(monkeypatch):
    calls = []
    monkeypatch.setattr("nltk.download", lambda *args, **kwargs: calls.append(args))
    monkeypatch.setattr("nltk.data.find", lambda *args, **kwargs: calls.append(args))
    validate_config(resolve_config(build_config("eda", {"eda.operations": "synonym"})))
    assert not calls
