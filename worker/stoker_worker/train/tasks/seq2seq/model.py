"""Loads and exports the model and its tokenizer, keeping an untied head untied."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from stoker_api.protocol import BadInput
from stoker_api.seq2seq import Seq2Seq
from stoker_worker.weights import Config
from stoker_worker.weights.loading import (
    load_pretrained,
    load_tokenizer,
    read_tensors,
    require_unquantised,
)
from stoker_worker.weights.location import ModelSource
from stoker_worker.weights.lora import adapter_weights, add_lora, linear_layer_names

_DEFAULT_LENGTH_LIMIT = 1024
_LAYER_DROPS = ("encoder_layerdrop", "decoder_layerdrop")


class Pretrained:
    """The model that a job starts from."""

    def __init__(self, spec: Seq2Seq, source: ModelSource) -> None:
        self._spec, self._source = spec, source
        self._says_untied = source.json().get("tie_word_embeddings") is False
        self._named_class = _named_class(source.json())
        self._config = _read_config(source, self._named_class, spec.trust_remote_code)
        self.tokenizer = load_tokenizer(source, trust_remote_code=spec.trust_remote_code)
        self._language_settings = self._set_languages()

    @property
    def length_limits(self) -> tuple[int, int]:
        positions = getattr(self._config, "max_position_embeddings", None)
        wanted = self._spec.max_source_length, self._spec.max_target_length
        if positions and max(limit or 0 for limit in wanted) > positions:
            raise BadInput(
                "LengthInvalid",
                f"{self._source.name} has only {positions} positions. "
                "Lower seq2seq.maxSourceLength and seq2seq.maxTargetLength to that.",
            )
        default = min(positions or _DEFAULT_LENGTH_LIMIT, _DEFAULT_LENGTH_LIMIT)
        return wanted[0] or default, wanted[1] or default

    def check(self) -> str:
        """What would be trained. It loads no weights, and refuses what the job would."""
        require_unquantised(self._source)
        source, target = self.length_limits
        trained = "a LoRA of" if self._spec.lora else "all of"
        return f"{trained} a {self._config.model_type} model, on up to {source} and {target} tokens"

    def for_training(self, sharded: bool) -> Any:
        model = self._load(**self._dropout_settings(sharded))
        if self._spec.lora:
            self._add_lora(model)
        return model

    def notes(self, sharded: bool) -> dict[str, str]:
        """Where `for_training` departs from the manifest or the model's config, by topic."""
        notes, rate = {}, self._spec.dropout
        if rate and not self._dropout_settings(sharded=False):
            notes["dropout"] = "seq2seq.dropout is ignored: the model's config has no such rate."
        if sharded and rate != 0 and any(getattr(self._config, name, 0) for name in _LAYER_DROPS):
            notes["layerdrop"] = "The model's LayerDrop is off, since fsdp cannot skip layers."
        return notes

    def export(self, weights: dict[str, torch.Tensor], folder: Path) -> None:
        """A plain transformers model. A LoRA is merged in, and saved by itself under adapter/."""
        model = self._load()
        config = self._add_lora(model) if self._spec.lora else None
        for name, weight in weights.items():
            model.get_parameter(name).data = weight
        if config:
            config.task_type, config.base_model_name_or_path = "SEQ_2_SEQ_LM", self._spec.model
            config.target_modules = sorted(config.target_modules)
            config.save_pretrained(folder / "adapter")
            adapter = {f"base_model.model.{n}": w for n, w in adapter_weights(weights).items()}
            save_file(adapter, folder / "adapter/adapter_model.safetensors", {"format": "pt"})
            _merge_adapters(model)
        # transformers trains Marian's table of positions, and would then leave it out.
        model._keys_to_ignore_on_save = None
        model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        # The T5 family always writes "tied", which would make older loaders drop a trained head.
        if not _is_tied(model) and not getattr(model.config, "scale_decoder_outputs", False):
            saved = json.loads((folder / "config.json").read_bytes())
            text = json.dumps(saved | {"tie_word_embeddings": False}, indent=2, sort_keys=True)
            (folder / "config.json").write_text(text + "\n")

    def _load(self, **settings: Any) -> Any:
        trusted = self._spec.trust_remote_code
        model_class = self._named_class or AutoModelForSeq2SeqLM
        model = load_pretrained(model_class, self._source, trust_remote_code=trusted, **settings)
        if self._says_untied and _is_tied(model):
            self._untie(model)
        for name, value in self._language_settings.items():
            setattr(model.generation_config, name, value)
        return model

    def _untie(self, model: Any) -> None:
        """transformers ties a head that equals the embeddings, and hides one that is missing."""
        head = model.get_output_embeddings()
        name = next(f"{name}.weight" for name, module in model.named_modules() if module is head)
        if not any(name in read_tensors(file) for file in self._source.fetch_weight_files()):
            raise BadInput(
                "ModelInvalid",
                f"The config of {self._source.name} says that its head is untied, but {name} is "
                "missing from its weights. Check that the model is complete.",
            )
        head.weight = torch.nn.Parameter(head.weight.detach().clone())

    def _add_lora(self, model: Any) -> Any:
        assert self._spec.lora
        targets = [name for name in linear_layer_names(model) if name != "lm_head"]
        return add_lora(model, self._spec.lora, targets)

    def _dropout_settings(self, sharded: bool) -> dict[str, float]:
        rate = self._spec.dropout
        settings = {} if rate is None else {"dropout": rate, "dropout_rate": rate}
        if rate == 0:
            settings |= {"attention_dropout": 0.0, "activation_dropout": 0.0}
        # Ranks that skipped different layers would wait for each other for ever under FSDP2.
        if rate == 0 or sharded:
            settings |= dict.fromkeys(_LAYER_DROPS, 0.0)
        return {name: value for name, value in settings.items() if hasattr(self._config, name)}

    def _set_languages(self) -> dict[str, int]:
        """Returns the generation settings that make the model write the target language."""
        spec, tokenizer = self._spec, self.tokenizer
        is_multilingual = hasattr(tokenizer, "src_lang")
        if is_multilingual != bool(spec.target_language):
            cure = "Set" if is_multilingual else "Use seq2seq.prefix in place of"
            raise BadInput(
                "LanguageInvalid",
                f"{self._source.name} {'needs' if is_multilingual else 'takes no'} language codes. "
                f"{cure} seq2seq.sourceLanguage and seq2seq.targetLanguage.",
            )
        if not (spec.source_language and spec.target_language):
            return {}
        self._language_token(spec.source_language)
        token = self._language_token(spec.target_language)
        tokenizer.src_lang, tokenizer.tgt_lang = spec.source_language, spec.target_language
        # mBART-25 ends a target with its code and starts decoding from it. The rest write it first.
        leads = tokenizer(text_target="")["input_ids"][0] == token
        return {"forced_bos_token_id" if leads else "decoder_start_token_id": token}

    def _language_token(self, code: str) -> int:
        special = self.tokenizer.all_special_tokens
        known = getattr(self.tokenizer, "lang_code_to_id", None) or {
            token: self.tokenizer.convert_tokens_to_ids(token) for token in special if "_" in token
        }
        if code not in known:
            message = f"{self._source.name} knows no language {code}. It has: {', '.join(known)}"
            raise BadInput("LanguageInvalid", message[:800])
        return known[code]


def _named_class(config: Config) -> Any:
    """For a config without the `model_type` that the Auto classes go by, as umT5-small's is."""
    if "model_type" in config or "auto_map" in config:
        return None
    names = config.get("architectures") or []
    known = (name for name in names if name.endswith("ForConditionalGeneration"))
    return getattr(transformers, next(known, ""), None)


def _read_config(source: ModelSource, named_class: Any, trusted: bool) -> Any:
    config_class = named_class.config_class if named_class else AutoConfig
    try:
        config = config_class.from_pretrained(source.fetch_settings(), trust_remote_code=trusted)
    except ValueError as error:
        cure = " To run its code, set seq2seq.trustRemoteCode." * ("auto_map" in source.json())
        message = f"{source.name} cannot be loaded: {' '.join(str(error).split())[:200]}{cure}"
        raise BadInput("ModelInvalid", message) from error
    if not config.is_encoder_decoder:
        raise BadInput(
            "ModelInvalid",
            f"{source.name} is a {config.model_type} model, and not an encoder-decoder. "
            "Name one such as T5 or BART, or train it with your own script.",
        )
    return config


def _is_tied(model: Any) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def _merge_adapters(model: Any) -> None:
    from peft.tuners.lora import LoraLayer

    for name, module in list(model.named_modules()):
        if isinstance(module, LoraLayer):
            base = module.get_base_layer()
            base.weight = torch.nn.Parameter(base.weight.detach().clone())  # it may be tied
            module.merge()
            model.set_submodule(name, base)
