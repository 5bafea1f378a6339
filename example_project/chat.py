"""Teaches a chat model to answer product reviews, with LoRA."""

import tiny
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    LlamaConfig,
    Trainer,
    TrainingArguments,
)


def encode(row, tokenizer):
    """The loss is on the answer and the token that ends it, and not on the prompt."""
    render = tokenizer.apply_chat_template
    prompt = render(row["messages"][:-1], tokenize=False, add_generation_prompt=True)
    encoded = tokenizer(render(row["messages"], tokenize=False), add_special_tokens=False)
    masked = len(tokenizer(prompt, add_special_tokens=False)["input_ids"])
    return dict(encoded, labels=[-100] * masked + encoded["input_ids"][masked:])


def make_trainer(checkpoint=None, targets=("q_proj", "v_proj", "down_proj")):
    """Without a checkpoint, a small random model stands in for one."""
    chats = load_dataset("json", data_files="data/chats.jsonl", split="train")
    if checkpoint:
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        model = AutoModelForCausalLM.from_pretrained(checkpoint)
    else:
        tokenizer = tiny.learn_tokenizer(m["content"] for chat in chats["messages"] for m in chat)
        ids = dict(
            pad_token_id=tokenizer.pad_token_id,
            eos_token_id=tokenizer.eos_token_id,
            bos_token_id=None,
        )
        model = AutoModelForCausalLM.from_config(
            LlamaConfig(vocab_size=len(tokenizer), **ids, **tiny.LAYERS)
        )
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=list(targets)))
    splits = chats.map(encode, fn_kwargs={"tokenizer": tokenizer}).train_test_split(0.1, seed=0)
    arguments = TrainingArguments(
        "runs/chat",
        learning_rate=2e-4,
        per_device_train_batch_size=4,
        eval_strategy="epoch",
        label_names=["labels"],
    )
    return Trainer(
        model,
        arguments,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        train_dataset=splits["train"],
        eval_dataset=splits["test"],
    )


def on_smollm():
    return make_trainer("HuggingFaceTB/SmolLM2-135M-Instruct")


if __name__ == "__main__":
    on_smollm().train()
