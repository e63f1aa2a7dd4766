"""One of torchft's replica groups. If it is restarted, it gets the weights from another."""

import argparse
import os
import time
from datetime import timedelta

import torch
from torchft import DistributedDataParallel, Manager, Optimizer, ProcessGroupGloo

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=200)
steps, patience = parser.parse_args().steps, timedelta(seconds=10)

model = torch.nn.Linear(8, 1)
sgd = torch.optim.SGD(model.parameters(), lr=0.05)
manager = Manager(
    pg=ProcessGroupGloo(patience),
    state_dict=model.state_dict,
    load_state_dict=model.load_state_dict,
    min_replica_size=1,
    replica_id=f"group_{os.environ['REPLICA_GROUP_ID']}",
    timeout=patience,
)
shared, optimizer = DistributedDataParallel(manager, model), Optimizer(manager, sgd)
while manager.current_step() < steps:
    inputs = torch.randn(32, 8)
    optimizer.zero_grad()
    loss = (shared(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
    time.sleep(0.02)  # in place of real work
    if manager.current_step() % 10 == 0:
        print(
            f"step {manager.current_step()}: {manager.num_participants()} groups, loss {loss:.4f}"
        )
manager.shutdown()
