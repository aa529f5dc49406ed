"""Writes `fixtures/`: very small random models saved by transformers, and what transformers makes of them.

Run by hand, in an environment with torch and transformers 5, which rlx itself never needs:

    python tests/models/make_references.py [NAME ...]
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers

FIXTURES = Path(__file__).parent / "fixtures"
PUBLISHED = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2": "distilbert/distilgpt2"}
WITH_GRADIENT = ["smollm3", "gemma3", "qwen3_moe"]
MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "s"), ("Ġ", "is"), ("a", "t"), ("Ġ", "a"), ("Ċ", "Ċ")]
CHAT_TEMPLATE = """{{ bos_token }}{% for message in messages %}
    {% if message.role == 'assistant' %}
A: {% generation %}{{ message.content }}{{ eos_token }}{% endgeneration %}
    {% else %}
{{ message.role[0] | upper }}: {{ message.content | trim }}
    {% endif %}
{% endfor %}
{% if tools is not none %}Tools: {{ tools | tojson }}{% endif %}
{% if add_generation_prompt %}A:{% endif %}"""
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " 2 × 3?\n"},  # noqa: RUF001 (a character of two bytes)
    {"role": "assistant", "content": "6"},
    {"role": "user", "content": "Café?"},
]


def small_tokenizer(adds_bos):
    import transformers

    symbols = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: n for n, symbol in enumerate(symbols)}, MERGES))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(symbols[:2])
    if adds_bos:
        core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE if adds_bos else None
    )


def small_config(name):
    import transformers

    common = {"vocab_size": 266, "bos_token_id": 0, "eos_token_id": 1}
    if name == "gpt2":
        return transformers.GPT2Config(
            n_embd=16, n_head=2, n_layer=2, n_positions=64, layer_norm_epsilon=0.02, **common
        )
    # An epsilon this large shows in the logits if it is not read.
    common |= {"hidden_size": 16, "num_attention_heads": 4, "max_position_embeddings": 512, "rms_norm_eps": 0.01}
    if name == "llama":
        return transformers.LlamaConfig(
            num_hidden_layers=5,  # Enough for rlx to scan over them.
            num_key_value_heads=2,
            head_dim=6,
            intermediate_size=12,
            attention_bias=True,
            mlp_bias=True,
            rope_parameters={"rope_type": "default", "rope_theta": 50.0},
            tie_word_embeddings=False,
            **common,
        )
    if name == "llama3":
        # In 32 positions a head's four pairs turn 5.1, 1.9, 0.7 and 0.3 times: one is kept, one mixed, two slowed.
        scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        rope = {"rope_type": "llama3", "rope_theta": 50.0, "original_max_position_embeddings": 32, **scaling}
        return transformers.LlamaConfig(
            num_hidden_layers=2,
            num_key_value_heads=2,
            head_dim=8,
            intermediate_size=12,
            rope_parameters=rope,
            tie_word_embeddings=True,
            **common,
        )
    if name == "qwen3":
        return transformers.Qwen3Config(
            num_hidden_layers=2,
            num_key_value_heads=2,
            head_dim=8,  # Not the width over the heads, as in the published ones.
            intermediate_size=12,
            tie_word_embeddings=True,
            **common,
        )
    if name == "smollm3":
        return transformers.SmolLM3Config(
            num_hidden_layers=3,
            num_key_value_heads=2,
            intermediate_size=12,
            no_rope_layers=[1, 0, 1],
            rope_parameters={"rope_type": "default", "rope_theta": 50.0},
            pad_token_id=None,
            **common,
        )
    if name == "gemma3":
        rope = {
            "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
            "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0},
        }
        return transformers.Gemma3TextConfig(
            num_hidden_layers=5,
            num_key_value_heads=2,
            head_dim=8,
            query_pre_attn_scalar=5,
            intermediate_size=12,
            sliding_window=5,  # Shorter than the prompt, and than its continuation.
            layer_types=["full_attention" if layer == 2 else "sliding_attention" for layer in range(5)],
            rope_parameters=rope,
            pad_token_id=None,
            **common,
        )
    if name == "qwen3_moe":
        return transformers.Qwen3MoeConfig(
            num_hidden_layers=2,
            num_key_value_heads=2,
            head_dim=8,
            moe_intermediate_size=8,
            num_experts=5,
            num_experts_per_tok=2,
            norm_topk_prob=True,
            **common,
        )
    # Like the published ones, this Qwen2 has more embeddings than tokens.
    return transformers.Qwen2Config(
        num_hidden_layers=2,
        num_key_value_heads=1,
        intermediate_size=40,
        tie_word_embeddings=True,
        **common | {"vocab_size": 272},
    )


def save_small_model(name):
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(small_config(name))
    # Freshly made, biases are 0, scales 1 and attention nearly uniform, all of which would hide mistakes.
    for path, weight in model.named_parameters():
        # Gemma's norms add 1. Doubled queries and keys would make attention so sharp as to magnify rounding.
        is_scale = weight.ndim == 1 and path.endswith("weight") and not (name == "gemma3" and "self_attn" in path)
        weight.data.normal_(float(is_scale), 0.1 if path.endswith("bias") else 0.35)
    model.to(torch.float32 if name in ("llama", "gpt2") else torch.bfloat16)
    model.save_pretrained(FIXTURES / name, max_shard_size="12KB" if name == "llama3" else "1GB")
    small_tokenizer(adds_bos=name == "llama").save_pretrained(FIXTURES / name)


def save_reference(name, model, tokenizer, text, messages, new_tokens):
    import torch

    def continuation(ids):
        batch = torch.tensor([ids])
        whole = model.generate(batch, attention_mask=torch.ones_like(batch), do_sample=False, max_new_tokens=new_tokens)
        greedy = whole[0, len(ids) :].tolist()
        return {"ids": ids, "greedy_ids": greedy, "greedy_text": tokenizer.decode(greedy, skip_special_tokens=True)}

    reference = {"plain": {"prompt": text, **continuation(tokenizer(text)["input_ids"])}}
    if tokenizer.chat_template:
        rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
        reference["chat"] = {"prompt": messages, "rendered": rendered, **continuation(ids)}
    with torch.no_grad():
        logits = model(torch.tensor([reference["plain"]["ids"]])).logits[0].numpy()
    spread = np.linspace(0, logits.shape[1] - 1, 400).round().astype(np.int32)
    columns = np.union1d(spread, np.argsort(logits)[:, -5:]).astype(np.int32)
    np.savez(FIXTURES / f"{name}.npz", columns=columns, logits=logits[:, columns])
    (FIXTURES / f"{name}.json").write_text(json.dumps(reference) + "\n")


def save_gradient(name, model):
    """Save the gradient of the plain prompt's log-probability, by the names of the model's own files."""
    import safetensors.numpy
    import torch

    ids = torch.tensor([json.loads((FIXTURES / f"{name}.json").read_text())["plain"]["ids"]])
    model(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).sum().backward()
    for weight in model.parameters():
        weight.data = weight.grad
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tensors = safetensors.numpy.load_file(Path(folder, "model.safetensors"))
    np.savez_compressed(FIXTURES / f"{name}_gradient.npz", **tensors)


def main(names):
    import torch
    import transformers

    for name in names:
        if name in PUBLISHED:
            source, tokenizer = PUBLISHED[name], transformers.AutoTokenizer.from_pretrained(PUBLISHED[name])
            text = "Zoë sold 48 clips in April, and half as many in May.\nAltogether, she"
            prompts = (text, [{"role": "user", "content": "Why is the sky blue?"}], 24)
        else:
            save_small_model(name)
            source, tokenizer = FIXTURES / name, transformers.PreTrainedTokenizerFast.from_pretrained(FIXTURES / name)
            text = "the café is 12."
            prompts = (text * 3 if name == "llama3" else text, CONVERSATION, 12)  # Past its original context.
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
        save_reference(name, model, tokenizer, *prompts)
        if name in WITH_GRADIENT:
            save_gradient(name, model)


if __name__ == "__main__":
    main(sys.argv[1:] or ["llama", "llama3", "qwen2", "qwen3", "gpt2", *WITH_GRADIENT, *PUBLISHED])
