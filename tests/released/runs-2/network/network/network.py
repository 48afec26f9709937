from torch import nn


def build(vocab_size, context):
    return nn.Sequential(nn.Embedding(vocab_size, 8), nn.Linear(8, 8), nn.Linear(8, vocab_size))
