import sys
from pathlib import Path

import torch
from torch import nn

from evictd_worker import Agent, DynamicTBE, Table
from evictd_worker.distributed import load_checkpoint, save_checkpoint, save_export


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = DynamicTBE("sparse", [Table("user", dim=16)], lr=0.1)
        self.head = nn.Linear(16, 1)

    def forward(self, ids):
        return self.head(self.users({"user": ids})["user"]).squeeze(1)


model = Model()
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
state = {"step": 0, "optimizer": optimizer}
if Path("checkpoint/.metadata").exists():
    load_checkpoint(model, "checkpoint", state)
agent = Agent([model.users], "127.0.0.1:7451", required=True)

for step in range(state["step"] + 1, int(sys.argv[1]) + 1):
    ids = (1e6 ** torch.rand(512)).long()  # a few IDs are popular, and most are rare
    clicked = (ids % 7 < 3).float()
    loss = nn.functional.binary_cross_entropy_with_logits(model(ids), clicked)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    agent.step()
    if step % 500 == 0:
        print(f"step {step}, loss {loss:.2f}")
        save_checkpoint(model, "checkpoint", state | {"step": step})
        save_export(model, "exports")
