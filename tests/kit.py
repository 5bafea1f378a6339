"""Small real models, a tokenizer and data for the tests. Nothing here needs the Hub."""

import atexit
import functools
import inspect
import random
import shutil
import tempfile
from pathlib import Path

import torch
import transformers as tf
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers, processors

_FOLDER = Path(tempfile.mkdtemp(prefix="checkpoints-"))
atexit.register(shutil.rmtree, _FOLDER, ignore_errors=True)

THINGS = ["lamp", "tent", "sofa", "oven", "boat", "drum", "vase", "coat"]
MOODS = [["awful", "flimsy"], ["plain", "fine"], ["lovely", "superb"]]
FILLERS = ["today", "again", "indeed", "somehow", "overall", "frankly", "still", "now"]
CLASSES = ["bad", "fair", "good"]
PAD, UNK, BOS, EOS, MASK, TURN = range(6)
_SPECIAL = ["<pad>", "<unk>", "<s>", "</s>", "<mask>", "<turn>"]
_WORDS = ["the", "is", "item", "how", "user", "assistant", ".", "?", *THINGS, *FILLERS, *CLASSES]
_WORDS += [word for mood in MOODS for word in mood] + [str(number) for number in range(200)]
VOCABULARY = len(_SPECIAL) + len(_WORDS)
CHAT_TEMPLATE = (
    "{% for m in messages %}<s> {{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<s> assistant {% endif %}"
)

_IDS = dict(vocab_size=VOCABULARY, pad_token_id=PAD, bos_token_id=BOS, eos_token_id=EOS)
_LAYERS = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
_GPT = dict(_IDS, n_embd=32, n_layer=2, n_head=2, n_positions=64)
_TWO_STACKS = dict(
    d_model=32, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=64, decoder_ffn_dim=64,
    encoder_attention_heads=2, decoder_attention_heads=2, decoder_start_token_id=BOS, **_IDS,
)  # fmt: skip
# Family: the class that saves its checkpoint, and its config.
FAMILIES = {
    "bert": ("BertForPreTraining", dict(_LAYERS, **_IDS, max_position_embeddings=64)),
    "roberta": ("RobertaForMaskedLM", dict(_LAYERS, **_IDS, max_position_embeddings=64)),
    "gpt2": ("GPT2LMHeadModel", _GPT),
    "gptj": ("GPTJForCausalLM", dict(_GPT, rotary_dim=8)),
    "llama": ("LlamaForCausalLM", dict(_LAYERS, **_IDS, max_position_embeddings=64)),
    "t5": ("T5ForConditionalGeneration", dict(
        _IDS, d_model=32, d_ff=64, d_kv=16, num_layers=1, num_heads=2, decoder_start_token_id=PAD,
    )),
    "bart": ("BartForConditionalGeneration", dict(_TWO_STACKS, max_position_embeddings=64)),
    "whisper": ("WhisperForConditionalGeneration", dict(
        _TWO_STACKS, num_mel_bins=8, max_source_positions=20, max_target_positions=32,
        begin_suppress_tokens=None,
    )),
    "wav2vec2": ("Wav2Vec2ForCTC", dict(
        _LAYERS, **_IDS, conv_dim=(16, 16), conv_stride=(5, 4), conv_kernel=(10, 8),
        num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2, mask_time_prob=0.0,
        ctc_loss_reduction="mean",
    )),
    "vit": ("ViTModel", dict(_LAYERS, image_size=48, patch_size=16)),
}  # fmt: skip


def tokenizer(wraps=False, **overrides):
    """A word-level tokenizer. One that `wraps` adds <s> and </s>, as an encoder's does."""
    vocabulary = {word: index for index, word in enumerate(_SPECIAL + _WORDS)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    if wraps:
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> $B </s>", [("<s>", BOS), ("</s>", EOS)]
        )
    names = ("pad_token", "unk_token", "bos_token", "eos_token", "mask_token")
    options = dict(zip(names, _SPECIAL, strict=False), chat_template=CHAT_TEMPLATE)
    options |= dict(
        additional_special_tokens=["<turn>"], model_input_names=["input_ids", "attention_mask"]
    )
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, **options | overrides)


@functools.cache
def checkpoint(family):
    kind, config = getattr(tf, FAMILIES[family][0]), FAMILIES[family][1]
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        kind(kind.config_class(**config)).save_pretrained(_FOLDER / family)
    if family != "vit":
        tokenizer(wraps=family in ("bert", "roberta")).save_pretrained(_FOLDER / family)
    return str(_FOLDER / family)


def save_checkpoints():
    """Save them all now: one that is first asked for in a sandbox would go with its scratch."""
    for family in FAMILIES:
        checkpoint(family)


def model(family, head, **config):
    return getattr(tf, f"AutoModelFor{head}").from_pretrained(checkpoint(family), **config)


def arguments(kind=tf.TrainingArguments, **overrides):
    usual = dict(output_dir="out", per_device_train_batch_size=4, per_device_eval_batch_size=4)
    usual |= dict(report_to=[], disable_tqdm=True, bf16=False, dataloader_pin_memory=False)
    return kind(**usual | overrides)


def trainer(model, rows, collator=None, *, kind=tf.Trainer, tokenizer=None, args=None, **keywords):
    """Build a trainer on any version. Keywords that it does not take go to its arguments."""
    own = inspect.signature(tf.Trainer).parameters
    passed = {name: keywords.pop(name) for name in list(keywords) if name in own}
    passed["processing_class" if "processing_class" in own else "tokenizer"] = tokenizer
    is_seq2seq = issubclass(kind, tf.Seq2SeqTrainer)
    args = args or arguments(
        tf.Seq2SeqTrainingArguments if is_seq2seq else tf.TrainingArguments, **keywords
    )
    return kind(model=model, args=args, data_collator=collator, train_dataset=rows, **passed)


def reviews(count, seed=0):
    """Distinct rows of unequal length, whose label follows from one word."""
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        label, thing = rng.randrange(3), rng.choice(THINGS)
        mood, tail = rng.choice(MOODS[label]), " ".join(rng.sample(FILLERS, rng.randrange(5)))
        text = f"item {seed} {number // 200} {number % 200} the {thing} is {mood} {tail} ."
        rows.append(dict(text=text, label=label, thing=thing, mood=mood))
    return rows


def encoded_reviews(count=32, seed=0, **options):
    encode = tokenizer(wraps=True)
    return [
        dict(encode(row["text"], **options), label=row["label"]) for row in reviews(count, seed)
    ]


def classifier(rows=None, *, family="bert", net=None, evaluation=None, collator=None, **keywords):
    """A sound three-class trainer, unless told otherwise. Lists of rows become Datasets."""
    rows = encoded_reviews() if rows is None else rows
    net = net or model(family, "SequenceClassification", num_labels=3)
    keywords = {"tokenizer": tokenizer(wraps=True), "eval_dataset": table(evaluation)} | keywords
    return trainer(net, table(rows), collator, **keywords)


def table(rows):
    return Dataset.from_list(rows) if type(rows) is list else rows


def answers(count=24, seed=0, ending=" </s>"):
    """Prompts with masked labels, followed by supervised answers."""
    encode, rows = tokenizer(), []
    for review in reviews(count, seed):
        prompt = encode(f"user {review['text']} how ? assistant")["input_ids"]
        answer = encode(f"the {review['thing']} is {CLASSES[review['label']]} .{ending}")[
            "input_ids"
        ]
        ids = prompt + answer
        rows.append(
            dict(input_ids=ids, attention_mask=[1] * len(ids), labels=[-100] * len(prompt) + answer)
        )
    return rows


def language_model(
    rows=None, *, family="llama", net=None, collator=None, evaluation=None, **keywords
):
    """A sound instruction-tuning trainer, unless told otherwise."""
    keywords = {"tokenizer": tokenizer(), "eval_dataset": table(evaluation)} | keywords
    collator = collator or tf.DataCollatorForSeq2Seq(keywords["tokenizer"])
    rows = answers() if rows is None else rows
    return trainer(net or model(family, "CausalLM"), table(rows), collator, **keywords)


def accuracy(prediction):
    return dict(accuracy=float((prediction.predictions.argmax(-1) == prediction.label_ids).mean()))


def with_loss(compute):
    """A Trainer class whose loss is `compute(trainer, model, inputs)`, which also gives outputs."""

    class Custom(tf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = compute(self, model, inputs)
            return (loss, outputs) if return_outputs else loss

    return Custom


def changed(rows, number, **columns):
    rows[number] = rows[number] | columns
    return rows
