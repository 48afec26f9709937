"""Looking tokens up in a table."""

from torch import Tensor
from torch.nn import functional as F


def embed(ids: Tensor, table: Tensor, tied: bool) -> Tensor:
    """The rows of `table`, whose gradient is dense in the end.

    A tied table gets a dense gradient from the output layer anyway. On a CPU, adding only the rows
    that were looked up to it saves zeroing, filling and adding a second one.
    """
    return F.embedding(ids, table, sparse=tied and table.device.type == "cpu")
