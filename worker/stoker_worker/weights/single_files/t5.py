"""T5's and umT5's encoders, under transformers' names or those of Wan's original file."""

from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.conversion import renamed
from stoker_worker.weights.single_files.layout import FileLayout, count

_UMT5_NAMES = {
    r"^token_embedding": "shared",
    r"^norm": "encoder.final_layer_norm",
    r"^blocks": "encoder.block",
    r"\.norm1": ".layer.0.layer_norm",
    r"\.attn\.": ".layer.0.SelfAttention.",
    r"\.pos_embedding\.embedding": ".layer.0.SelfAttention.relative_attention_bias",
    r"\.norm2": ".layer.1.layer_norm",
    r"\.ffn\.gate\.0": ".layer.1.DenseReluDense.wi_0",
    r"\.ffn\.fc1": ".layer.1.DenseReluDense.wi_1",
    r"\.ffn\.fc2": ".layer.1.DenseReluDense.wo",
}


def _config(tensors: Tensors) -> Config:
    tensors = _convert(tensors)
    vocabulary, width = tensors["shared.weight"].shape
    block = "encoder.block.0.layer"
    buckets, heads = tensors[f"{block}.0.SelfAttention.relative_attention_bias.weight"].shape
    return {
        "vocab_size": vocabulary,
        "d_model": width,
        "d_kv": len(tensors[f"{block}.0.SelfAttention.q.weight"]) // heads,
        "d_ff": len(tensors[f"{block}.1.DenseReluDense.wi_0.weight"]),
        "num_heads": heads,
        "num_layers": count(tensors, r"encoder\.block\.(\d+)"),
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu",
    }


def _convert(tensors: Tensors) -> Tensors:
    tensors = renamed(tensors, _UMT5_NAMES)
    return {"encoder.embed_tokens.weight": tensors["shared.weight"], **tensors}


# ComfyUI's files carry the tokenizer.
_T5 = FileLayout(_config, _convert, r"text_encoders\.(um)?t5xxl\.transformer\.", "spiece_model")
LAYOUTS = {"UMT5EncoderModel": _T5, "T5EncoderModel": _T5}
