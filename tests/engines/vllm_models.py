"""Tiny random drafters, and models with latent attention or images, to go with `tiny_model`."""

import base64
import io
import json
import re
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.engines.vllm_support import tiny_model

IMAGE_TOKEN, IMAGE_TOKENS = 3, 64


def draft_model(target, folder, seed=0):
    """The target with noise, so that some of its tokens are accepted and some are rejected."""
    shutil.copytree(target, folder, dirs_exist_ok=True)
    numbers = torch.Generator().manual_seed(seed)
    weights = {
        name: tensor + 0.005 * torch.randn(tensor.shape, generator=numbers)
        for name, tensor in load_file(target / "model.safetensors").items()
    }
    save_file(weights, folder / "model.safetensors")
    return folder


def eagle_head(target, folder):
    """One layer, whose KV at a position comes from the target's state there and the next token."""
    folder.mkdir()
    weights = {
        name.removeprefix("model."): tensor
        for name, tensor in load_file(target / "model.safetensors").items()
        if name.startswith(("model.layers.0.", "model.embed_tokens.")) and "input_layernorm" not in name
    }
    weights["fc.weight"] = 0.1 * torch.randn(256, 512, generator=torch.Generator().manual_seed(0))
    save_file(weights, folder / "model.safetensors")
    config = json.loads((target / "config.json").read_text()) | {"num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def mla_model(folder):
    """vLLM's CPU kernel takes only DeepSeek's latent size. Every layer is dense."""
    latent = {"kv_lora_rank": 512, "q_lora_rank": None, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64}
    sizes = {"v_head_dim": 64, "num_key_value_heads": 4, "num_hidden_layers": 2, "first_k_dense_replace": 2}
    return tiny_model(folder, "deepseek_v3", **latent, **sizes)


def image_model(folder):
    """A LLaVA whose tokenizer has a word for each id: `w7` is token 7."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    text = transformers.AutoConfig.from_pretrained(tiny_model(folder, "llama"))
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=64, patch_size=8)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=IMAGE_TOKEN, image_seq_length=IMAGE_TOKENS
    )
    folder = folder / "llava"
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM reads the vision tower's weights by the names that published checkpoints have.
    weights = {
        re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(weights, folder / "model.safetensors")
    words = {"<image>" if token == IMAGE_TOKEN else f"w{token}": token for token in range(text.vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<image>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    images = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 64}, "crop_size": 64}
    processor = {"processor_class": "LlavaProcessor", "patch_size": 8, "num_additional_image_tokens": 1}
    processor["vision_feature_select_strategy"] = "default"
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder


def image_url(seed):
    """Noise, in a format that needs no image library."""
    pixels = np.random.default_rng(seed).bytes(64 * 64 * 3)
    return "data:image/x-portable-pixmap;base64," + base64.b64encode(b"P6 64 64 255\n" + pixels).decode()


def prompt_embeddings(tokens, seed):
    file = io.BytesIO()
    torch.save(0.1 * torch.randn(tokens, 256, generator=torch.Generator().manual_seed(seed)), file)
    return base64.b64encode(file.getvalue()).decode()
