"""Tiny backbones with random weights, each saved in a folder as the hub has them."""

import json
import string

import pytest
import torch

WORDS = "my the about invoice parcel password late please help with"
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def build(folder):
    library = pytest.importorskip("transformers")
    torch.manual_seed(0)
    letters = [*string.ascii_lowercase, *string.digits]
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *WORDS.split(),
        *letters,
        *(f"##{c}" for c in letters),
    ]
    tokenizer = library.BertTokenizer(vocab={token: place for place, token in enumerate(tokens)})
    text = library.BertConfig(vocab_size=len(tokens), max_position_embeddings=24, initializer_range=0.3, **SMALL)
    vit = library.ViTConfig(image_size=16, patch_size=8, initializer_range=0.3, **SMALL)
    resnet = library.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    models = {
        "bert": library.BertModel(text),
        "vit": library.ViTForImageClassification(vit),  # which has no pooler
        "resnet": library.ResNetModel(resnet),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
    tokenizer.save_pretrained(folder / "bert")
    colours = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    processors = {
        "vit": {"image_processor_type": "ViTImageProcessor", "size": 16},
        "resnet": {"image_processor_type": "ConvNextImageProcessor", "size": 16, "crop_pct": 0.8, "resample": 3},
    }
    for name, processor in processors.items():
        (folder / name / "preprocessor_config.json").write_text(json.dumps(processor | colours))
    return folder
