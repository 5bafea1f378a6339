"""A tokenizer learned from the shipped data, so that the example runs without a download."""

from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

LAYERS = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)
CHAT_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def learn_tokenizer(texts):
    backend = ByteLevelBPETokenizer()
    special = ["<|pad|>", "<|end|>", "<|user|>", "<|assistant|>"]
    backend.train_from_iterator(texts, vocab_size=600, special_tokens=special, show_progress=False)
    backend.save("tokenizer.json")
    return PreTrainedTokenizerFast(
        tokenizer_file="tokenizer.json",
        pad_token="<|pad|>",
        eos_token="<|end|>",
        chat_template=CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )
