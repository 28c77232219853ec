"""Six pretrained models, tiny random ones of the same classes, and made-up data for both."""

import json
import random
import string

import torch
import transformers as hf
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

NAMES = {
    "resnet": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "gpt2": "distilbert/distilgpt2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "sentence": "sentence-transformers/all-MiniLM-L6-v2",
}
_SUBJECTS = ("the film", "this book", "our hotel", "the food", "her new song", "the last train", "my phone")
_VERDICTS = ("was great", "is dull", "felt too long", "made me smile", "broke in a week", "is worth the price")
_ENDINGS = ("", " today", " as we had feared", " but nobody seemed to mind", " and i would say so again")
_BERT = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 40}


def sentences(count, seed=0):
    """Of one or two clauses, so that lengths differ widely."""
    choose = random.Random(seed).choice

    def clause():
        return f"{choose(_SUBJECTS)} {choose(_VERDICTS)}{choose(_ENDINGS)}"

    return [", and ".join(clause() for _ in range(choose((1, 2)))) + "." for _ in range(count)]


def images(count, seed=0):
    """Smooth patches of colour, of several sizes."""
    source = random.Random(seed)
    sizes = [(source.randint(30, 60), source.randint(30, 60)) for _ in range(count)]
    return [Image.frombytes("RGB", (4, 4), source.randbytes(48)).resize(size) for size in sizes]


def write_data(kind, folder, count, seed=0):
    """DATA for this kind of model: a folder of images, pairs in JSON Lines, or lines of text."""
    path = folder / f"data-{seed}"
    if kind in ("resnet", "vit"):
        path.mkdir()
        for number, image in enumerate(images(count, seed)):
            image.save(path / f"{number:04}.png")
        return path
    lines = sentences(count, seed)
    if kind == "reranker":
        pairs = zip(lines, sentences(count, seed + 100), strict=True)
        lines = [json.dumps({"text": text, "text_pair": pair}) for text, pair in pairs]
    path = path.with_suffix(".jsonl" if kind == "reranker" else ".txt")
    path.write_text("\n".join(lines))
    return path


def word_tokenizer(**options):
    words = sorted(set(" ".join(_SUBJECTS + _VERDICTS + _ENDINGS).split()) | set(string.punctuation))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    return hf.BertTokenizer(vocab={token: number for number, token in enumerate(tokens)}, **options)


def byte_tokenizer(**options):
    tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    return hf.GPT2Tokenizer(vocab={token: number for number, token in enumerate(tokens)}, merges=[], **options)


def write_sentence_files(folder, pooling, after=(), max_length=48):
    """What makes a transformer's folder a sentence-transformers model."""
    steps = [("Transformer", ""), ("Pooling", "1_Pooling"), *after]
    files = {
        "modules.json": [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in steps],
        "sentence_bert_config.json": {"max_seq_length": max_length},
        "1_Pooling/config.json": pooling,
    }
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def save_tiny(kind, folder):
    """A Hugging Face folder with a small random model of the same class as NAMES[kind]."""
    torch.manual_seed(0)
    text = {"vocab_size": 257, "max_position_embeddings": 64, "initializer_range": 0.2}
    if kind == "resnet":
        config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=5)
        parts = hf.ResNetForImageClassification(config), hf.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    elif kind == "vit":
        config = hf.ViTConfig(image_size=32, patch_size=8, num_labels=5, **_BERT)
        parts = hf.ViTForImageClassification(config), hf.ViTImageProcessorPil(size={"height": 32, "width": 32})
    elif kind == "distilbert":
        config = hf.DistilBertConfig(dim=24, n_layers=2, n_heads=2, hidden_dim=40, **text)
        parts = hf.DistilBertForSequenceClassification(config), word_tokenizer()
    elif kind == "gpt2":
        config = hf.GPT2Config(vocab_size=257, n_positions=160, n_embd=24, n_layer=2, n_head=2)
        config.bos_token_id = config.eos_token_id = 256
        parts = hf.GPT2LMHeadModel(config), byte_tokenizer()
    elif kind == "reranker":
        parts = hf.BertForSequenceClassification(hf.BertConfig(num_labels=1, **text, **_BERT)), word_tokenizer()
    else:
        parts = hf.BertModel(hf.BertConfig(**text, **_BERT)), word_tokenizer()
    for part in parts:
        part.save_pretrained(folder)
    if kind == "sentence":
        write_sentence_files(folder, {"pooling_mode_mean_tokens": True}, [("Normalize", "2_Normalize")])
    return folder
