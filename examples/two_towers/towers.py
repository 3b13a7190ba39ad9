"""The dense half of the model, which the trainer and the server share."""

from torch import nn

DIM = 16


class Towers(nn.Module):
    """Scores how well a user and an item fit, given their embeddings."""

    def __init__(self):
        super().__init__()
        self.user = nn.Sequential(nn.Linear(DIM, 32), nn.ReLU(), nn.Linear(32, 8))
        self.item = nn.Sequential(nn.Linear(DIM, 32), nn.ReLU(), nn.Linear(32, 8))

    def forward(self, rows):
        return (self.user(rows["user"]) * self.item(rows["item"])).sum(dim=1)
