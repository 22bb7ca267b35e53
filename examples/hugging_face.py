"""Generate text with a compiled Hugging Face model: `python hugging_face.py [MODEL] [PROMPT]`."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "model", nargs="?", default="distilbert/distilgpt2", help="a name on the Hub, or a folder"
)
parser.add_argument("prompt", nargs="?", default="The compiler finished and")
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model).to(device).eval()
inputs = tokenizer(arguments.prompt, return_tensors="pt").to(device)

# With a static cache, every new token runs the same graph.
how = {"max_new_tokens": 12, "cache_implementation": "static", "pad_token_id": 0, "disable_compile": True}
expected = model.generate(**inputs, **how)
model.forward = torch.compile(model.forward, backend="raycompile")
tokens = model.generate(**inputs, **how)

print(tokenizer.decode(tokens[0]))
print("The same tokens as eager:", torch.equal(tokens, expected))
