"""Learn a number from the rewards that reward_server.py gives. Its address is the argument."""

import json
import sys
import urllib.request

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
mean = torch.zeros(1)
for step in range(1, 41):
    samples = mean + torch.randn(64)
    with direct.open(f"http://{sys.argv[1]}", json.dumps(samples.tolist()).encode()) as reply:
        rewards = torch.tensor(json.load(reply))
    gradient = ((rewards - rewards.mean()) * (samples - mean)).mean()
    dist.all_reduce(gradient)
    mean += 0.2 * gradient / dist.get_world_size()
    if dist.get_rank() == 0 and step % 10 == 0:
        print(f"step {step}: reward {rewards.mean():.2f}, mean {mean.item():.2f}")
dist.destroy_process_group()
