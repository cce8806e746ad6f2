"""A tiny configuration of each Transformers family, with samples of uneven length and a collator for them."""

import dataclasses
from collections.abc import Callable

import torch
import transformers as tf
from torch.nn.utils.rnn import pad_sequence

IDS = 40
LAYERS = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
TEXT = LAYERS | dict(
    vocab_size=IDS, max_position_embeddings=64, bos_token_id=2, eos_token_id=3, pad_token_id=1
)
DECODER = TEXT | dict(num_key_value_heads=1, head_dim=8)
IMAGES = LAYERS | dict(image_size=8, patch_size=4)
TWO_STACKS = dict(
    vocab_size=IDS, d_model=16, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=24, decoder_ffn_dim=24,
    encoder_attention_heads=2, decoder_attention_heads=2,
    bos_token_id=2, eos_token_id=3, pad_token_id=1, decoder_start_token_id=2,
)  # fmt: skip
PADDING = {"input_ids": 1, "labels": -100}


def pad(items):
    """To the longest in the batch, as Transformers' collators do."""
    columns = {key: [torch.as_tensor(item[key]) for item in items] for key in items[0]}
    return {
        key: pad_sequence(rows, True, PADDING.get(key, 0)) if rows[0].dim() else torch.stack(rows)
        for key, rows in columns.items()
    }


def number(low, high):
    return int(torch.randint(low, high + 1, ()))


def ids(low=2, high=20):
    return torch.randint(4, IDS, [number(low, high)]).tolist()


def text():
    tokens = ids()
    return {"input_ids": tokens, "attention_mask": [1] * len(tokens)}


def with_prompt():
    sample = text()
    prompt = number(0, len(sample["input_ids"]))
    return sample | {"labels": [-100] * prompt + sample["input_ids"][prompt:]}


def with_masks():
    sample = text()
    return sample | {"labels": [token if number(0, 2) == 0 else -100 for token in sample["input_ids"]]}


def with_class():
    return text() | {"labels": number(0, 1)}


def with_tags():
    sample = text()
    return sample | {"labels": [token % 2 if token % 5 else -100 for token in sample["input_ids"]]}


def with_span():
    """Of one length, since the loss is a softmax over the positions, padding included."""
    return {"input_ids": ids(9, 9), "start_positions": number(0, 9), "end_positions": number(0, 9)}


def translation():
    return text() | {"labels": ids(1, 9)}


def image():
    return {"pixel_values": torch.randn(3, 8, 8).double()}


def speech():
    sound = torch.randn(number(120, 300)).double()
    return {"input_values": sound, "attention_mask": [1] * len(sound), "labels": ids(1, 4)}


@dataclasses.dataclass
class Family:
    model: str
    config: dict
    sample: Callable
    tolerance: float = 1e-8

    def make(self):
        """In evaluation mode, as from_pretrained leaves a model, and without dropout."""
        kind = getattr(tf, self.model)
        config = kind.config_class(**self.config)
        for name, value in config.to_dict().items():
            if "drop" in name and isinstance(value, float):
                setattr(config, name, 0.0)
        return kind(config).double().eval()

    def samples(self, count):
        return [self.sample() for _ in range(count)]


IN_FLOAT32 = 1e-6  # the model itself computes its loss, a norm or a softmax in it
FAMILIES = {
    "gpt2": Family("GPT2LMHeadModel", TEXT, with_prompt, IN_FLOAT32),
    "llama": Family("LlamaForCausalLM", DECODER, with_prompt, IN_FLOAT32),
    "qwen": Family("Qwen3ForCausalLM", DECODER, with_prompt, IN_FLOAT32),
    "gemma": Family("Gemma3ForCausalLM", DECODER | dict(sliding_window=6), with_prompt, IN_FLOAT32),
    "mixtral": Family(
        "MixtralForCausalLM",
        DECODER | dict(num_local_experts=4, experts_implementation="eager"),
        with_prompt,
        IN_FLOAT32,
    ),
    "bert": Family("BertForMaskedLM", TEXT, with_masks),
    "bert_spans": Family("BertForQuestionAnswering", TEXT, with_span),
    "roberta": Family("RobertaForSequenceClassification", TEXT, with_class),
    "deberta": Family(
        "DebertaV2ForTokenClassification",
        TEXT | dict(relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]),
        with_tags,
    ),
    "modernbert": Family(
        "ModernBertForMaskedLM",
        TEXT | dict(local_attention=8, cls_token_id=2, sep_token_id=3),
        with_masks,
        IN_FLOAT32,
    ),
    "t5": Family(
        "T5ForConditionalGeneration",
        dict(
            vocab_size=IDS, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, decoder_start_token_id=0
        ),
        translation,
        IN_FLOAT32,
    ),
    "bart": Family(
        "BartForConditionalGeneration", TWO_STACKS | dict(max_position_embeddings=64), translation
    ),
    "vit": Family("ViTForImageClassification", IMAGES, lambda: image() | {"labels": number(0, 1)}),
    "clip": Family(
        "CLIPModel", dict(text_config=TEXT, vision_config=IMAGES, projection_dim=8), lambda: image() | text()
    ),
    "whisper": Family(
        "WhisperForConditionalGeneration",
        TWO_STACKS | dict(num_mel_bins=4, max_source_positions=6, max_target_positions=16),
        lambda: {"input_features": torch.randn(4, 12).double(), "labels": ids(1, 9)},
    ),
    "wav2vec2": Family(
        "Wav2Vec2ForCTC",
        TEXT
        | dict(conv_dim=[8, 8], conv_stride=[4, 3], conv_kernel=[6, 3], feat_extract_norm="layer")
        | dict(num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2, apply_spec_augment=False),
        speech,
        IN_FLOAT32,
    ),
}
