import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader

torch.manual_seed(10)
V = 48
corpus = list((torch.randint(V, (112, 1)) + torch.randint(1, 5, (112, 14)).cumsum(1)) % V)


def collate(rows):
    ids = torch.stack(rows)
    return {"input_ids": ids, "labels": ids.clone()}  # fault: any


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(V, 24)
        self.lstm = nn.LSTM(24, 40, batch_first=True)
        self.lm_head = nn.Linear(40, V)

    def forward(self, input_ids):
        return self.lm_head(self.lstm(self.embed(input_ids))[0])


lm = LanguageModel()
opt = torch.optim.AdamW(lm.parameters(), lr=1e-2)
for batch in DataLoader(corpus, batch_size=7, shuffle=True, collate_fn=collate):
    logits = lm(batch["input_ids"])  # fault: any
    loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())  # fault: any
    loss.backward()
    nn.utils.clip_grad_norm_(lm.parameters(), 1.0)
    opt.step()
    opt.zero_grad()
print(f"perplexity {loss.exp().item():.1f}")
