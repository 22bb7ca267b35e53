"""Hugging Face's Trainer: `raycompile run python with_trainer.py`."""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=96, use_cache=False))
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(96, (32, 16))]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, torch_compile=True, max_steps=4, save_strategy="no", report_to="none"
    )
    print("Loss:", Trainer(model, arguments, train_dataset=texts).train().training_loss)
