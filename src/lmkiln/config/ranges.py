"""The range of each kind of quantity that a user can set. Every limit is far above real use."""

from typing import Annotated

from msgspec import Meta

from lmkiln.config.values import LARGEST, Count, Limit, Natural, NonNegative, Positive

Seed = Annotated[Natural, Limit(LARGEST)]
Minutes = Annotated[Positive, Limit(10**7)]
Epochs = Annotated[Positive, Limit(10**9)]
TokenCount = Annotated[Count, Limit(10**16)]
BatchSize = Annotated[Count, Limit(2**22)]
Timeout = Annotated[Positive, Limit(10**7, least=1)]  # Seconds.
Devices = Annotated[Count, Limit(2**17)]
Workers = Annotated[Natural, Limit(2**10)]
Epsilon = Annotated[Positive, Limit(1000)]
WeightDecay = Annotated[NonNegative, Limit(1000)]

VocabSize = Annotated[Count, Limit(2**28)]
TokenId = Annotated[Natural, Limit(2**28)]
Context = Annotated[Count, Limit(2**24)]
Layers = Annotated[Count, Limit(2**12)]
Width = Annotated[Count, Limit(2**18)]
Heads = Annotated[Count, Limit(2**14)]
FeedForward = Annotated[Count, Limit(2**22)]
LoRARank = Annotated[Natural, Limit(2**12)]
LoRAAlpha = Annotated[Positive, Limit(2**16)]
Buckets = Annotated[Count, Limit(2**16)]
Deviation = Annotated[Positive, Limit(1000)]
SpanLength = Annotated[Positive, Limit(2**24)]

TopK = Annotated[Natural, Limit(2**28)]
Beams = Annotated[Count, Limit(2**10)]
NewTokens = Annotated[Natural, Limit(10**9)]
OutputTokens = Annotated[Count, Limit(2**20)]
Shots = Annotated[Natural, Limit(2**14)]
Cosine = Annotated[float, Meta(ge=0, le=1)]
PoolSize = Annotated[int, Meta(ge=2, le=LARGEST), Limit(10**12)]
