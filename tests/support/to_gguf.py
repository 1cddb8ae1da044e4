"""usage: to_gguf.py MODEL_DIRECTORY OUTPUT_PATH. Convert a small Llama or BERT model to GGUF."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import safetensors

# SmolLM2's chat template omits tools and tool calls, so these fragments are added to it.
TOOLS_TEMPLATE = (
    r"{% if tools %}{{ '<|im_start|>system\nCall a tool: ' + tools|tojson + '<|im_end|>\n' }}"
    r"{% endif %}"
)
MESSAGE_TEMPLATE = (
    r"""(message.content or '') }}{% for t in message.tool_calls or [] %}{{ '<tool_call>\n"""
    r"""{"name": "' + t.function.name + '", "arguments": ' + t.function.arguments|tojson"""
    r""" + '}\n</tool_call>' }}{% endfor %}{{ ''"""
)


def convert_wordpiece_token(token, special_tokens):
    """Return `token` in llama.cpp's form, which marks word starts instead of continuations."""
    if token in special_tokens:
        return token
    return token[2:] if token.startswith("##") else "\u2581" + token


def add_bert_metadata(writer, config, vocab, special_tokens):
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_token_type_count(2)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_list([convert_wordpiece_token(token, special_tokens) for token in vocab])


def add_llama_metadata(writer, config, vocab, merges, template):
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(vocab)
    writer.add_token_merges(merges)
    writer.add_chat_template(
        TOOLS_TEMPLATE + template.replace("message['content']", MESSAGE_TEMPLATE)
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def add_weights(writer, config, weights, is_bert):
    architecture = gguf.MODEL_ARCH.BERT if is_bert else gguf.MODEL_ARCH.LLAMA
    name_map = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    half_head_size = config["hidden_size"] // config["num_attention_heads"] // 2
    for key, tensor in sorted(safetensors.deserialize(weights)):
        if key.startswith("pooler.") or key.endswith("position_ids"):
            continue
        if tensor["dtype"] == "BF16":
            bits = np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16
        else:
            bits = np.frombuffer(tensor["data"], "<u4")
        array = bits.view("<f4").reshape(tensor["shape"])
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp interleaves rotary halves
            halves = array.reshape(-1, 2, half_head_size, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        precision = gguf.GGMLQuantizationType["Q8_0" if array.ndim == 2 and not is_bert else "F32"]
        name = name_map.get_name(key, (".weight", ".bias"))
        writer.add_tensor(name, gguf.quantize(array, precision), raw_dtype=precision)


def convert_model(model_directory, output_path):
    config, tokenizer, tokenizer_config = (
        json.loads((model_directory / f"{name}.json").read_bytes())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    is_bert = config["model_type"] == "bert"
    token_ids = tokenizer["model"]["vocab"]
    vocab = sorted(token_ids, key=token_ids.get)
    special_tokens = {token["content"] for token in tokenizer["added_tokens"]}
    writer = gguf.GGUFWriter(output_path, config["model_type"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_token_types([3 if token in special_tokens else 1 for token in vocab])
    if is_bert:
        add_bert_metadata(writer, config, vocab, special_tokens)
    else:
        merges = tokenizer["model"]["merges"]
        add_llama_metadata(writer, config, vocab, merges, tokenizer_config["chat_template"])
    add_weights(writer, config, (model_directory / "model.safetensors").read_bytes(), is_bert)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert_model(Path(sys.argv[1]), sys.argv[2])
