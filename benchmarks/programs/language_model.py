"""Import transformers, and take one step on a tiny model."""

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

dist.init_process_group("gloo")
config = GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, bos_token_id=0, eos_token_id=0)
model = torch.nn.parallel.DistributedDataParallel(GPT2LMHeadModel(config))
tokens = torch.zeros(2, 4, dtype=torch.long)
model(tokens, labels=tokens).loss.backward()
torch.optim.AdamW(model.parameters()).step()
dist.destroy_process_group()
