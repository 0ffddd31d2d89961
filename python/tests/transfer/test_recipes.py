"""The manual's recipe for transformers, against from_pretrained."""

import os
import re
from pathlib import Path

import pytest
import torch

import pinpool.torch
from runtime import SIMULATED

MANUAL = Path(__file__).parents[3] / "docs/models.md"
DEVICE = "cpu" if SIMULATED else "cuda"  # the simulator runs no kernels

pytestmark = pytest.mark.listening


def check_recipe(folder):
    pytest.importorskip("transformers")
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    (recipe,) = (block for block in blocks if "from_pretrained" in block)
    exec(recipe, names := {"pinpool": pinpool, "folder": folder, "device": DEVICE})
    ours, tokens = names["model"], torch.arange(1, 20, device=DEVICE)[None]
    theirs = type(ours).from_pretrained(folder, device_map=DEVICE)
    assert ours(tokens).logits.equal(theirs(tokens).logits)
    assert ours.get_output_embeddings().weight is ours.get_input_embeddings().weight


@pytest.mark.long
@pytest.mark.parametrize(
    "model",
    [
        "openai-community/gpt2",
        "google-bert/bert-base-uncased",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_the_recipe_gives_a_real_models_outputs(model):
    if os.environ.get("PINPOOL_OFFLINE"):
        pytest.skip("PINPOOL_OFFLINE is set, and the checkpoint is a download")
    from huggingface_hub import snapshot_download

    check_recipe(snapshot_download(model, allow_patterns=["config.json", "model.safetensors"]))


def test_the_recipe_handles_shards_ties_and_rotary_buffers(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(**sizes, **heads, tie_word_embeddings=True)
    transformers.Qwen2ForCausalLM(config).save_pretrained(tmp_path, max_shard_size="20KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    check_recipe(tmp_path)
