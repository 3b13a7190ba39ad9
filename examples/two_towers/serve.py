"""Scores users and items with the latest model that train.py exported. It needs no TorchRec, and no daemon."""

import sys
from multiprocessing.connection import Listener
from pathlib import Path

import torch
from towers import DIM, Towers

from evictd_worker import ServingTBE, Table
from evictd_worker.distributed import load_export

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
(folder / "server").unlink(missing_ok=True)
tables, towers = ServingTBE("tables", [Table("user", DIM), Table("item", DIM)]), Towers()

with Listener(str(folder / "server")) as listener:
    while True:
        with listener.accept() as client:
            request = client.recv()
            # A busy server would do this on a thread of its own, every few seconds.
            if report := load_export(tables, folder / "exports"):
                towers.load_state_dict(torch.load(folder / "towers.pt"))
                print(report, flush=True)
            rows = tables({feature: torch.tensor(ids) for feature, ids in request.items()})
            client.send(towers(rows).tolist())
