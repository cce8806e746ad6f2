"""A tiny Llama that learns the alphabet, and samples text in a callback as it trains."""

import string

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import lockstep

LETTERS = string.ascii_lowercase


def sample(step: lockstep.Step, model: nn.Module) -> None:
    """Every rank calls this with the live model, and rank 0's numbers are logged."""
    if (step.number + 1) % 20 == 0:
        prompt = torch.tensor([[LETTERS.index("k")]], device=model.device)
        ids = model.eval().generate(prompt, max_new_tokens=15, do_sample=True, temperature=0.5)[0]
        model.train()
        print("".join(LETTERS[index] for index in ids))
        step.log(in_order=(ids.diff() % len(LETTERS) == 1).double().mean())


torch.manual_seed(0)
texts = (torch.randint(len(LETTERS), (640, 1)) + torch.arange(16)) % len(LETTERS)
sizes = dict(hidden_size=32, intermediate_size=64, num_attention_heads=2, num_hidden_layers=1)
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(LETTERS), bos_token_id=None, eos_token_id=None, **sizes))

data = [{"input_ids": ids, "labels": ids} for ids in texts]
run = lockstep.fit(model, data, callbacks=[sample], optimizer="adamw", lr=0.01, batch_size=16, epochs=2)
print("share of letters in order", run.history[-1]["in_order"])
