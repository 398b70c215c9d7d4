"""Fine-tune a bag-of-words classifier: first the head, then the embeddings as well."""
# from step: 71
import torch
from torch import nn

torch.manual_seed(11)
polarity = torch.randn(60)
vectors = torch.randn(60, 10) * 0.5


class Sentiment(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag.from_pretrained(vectors, freeze=True)
        self.head = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, tokens):
        return self.head(self.bag(tokens)).squeeze(1)


model = Sentiment()
params = [p for p in model.parameters() if p.requires_grad]  # fault: any
optimizer = torch.optim.Adam(params, lr=1e-2)  # fault: any
criterion = nn.BCEWithLogitsLoss()
for epoch in range(6):
    if epoch == 2:
        model.bag.requires_grad_(True)  # fault: any
    total = 0.0
    for _ in range(35):
        tokens = torch.randint(0, 60, (32, 7))
        loss = criterion(model(tokens), (polarity[tokens].sum(1) > 0).float())
        model.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch} loss {total / 35:.4f}")
