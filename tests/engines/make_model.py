"""Downloads a small Llama-shaped model, and writes it as a GGUF file for llama.cpp."""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (It gives NumPy the bfloat16 that the weights are stored in.)
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_shape(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def write_tokenizer(writer, source):
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens]
    )
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)


def write_weights(writer, source, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, stored in load_file(source / "model.safetensors").items():
        weights = stored.astype("float32")
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # The checkpoint rotates row i with row i + half_head; llama.cpp rotates neighbours.
            halves = weights.reshape(-1, 2, half_head, config["hidden_size"])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        kind = gguf.GGMLQuantizationType["Q8_0" if weights.ndim == 2 else "F32"]
        writer.add_tensor(
            names.get_name(name, (".weight",)), gguf.quantize(weights, kind), raw_dtype=kind
        )


def main(target):
    source = target.with_suffix("")
    snapshot_download(REPOSITORY, local_dir=source, allow_patterns=["*.json", "model.safetensors"])
    config = json.loads((source / "config.json").read_bytes())
    unfinished = target.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, "llama")
    write_shape(writer, config)
    write_tokenizer(writer, source)
    write_weights(writer, source, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
