"""Functions in a token store. A group holds the forms that one function has in several builds.

PART.bin has the ids of each form without any marks, PART.ends says where each form ends, and
PART.groups says where each group ends, in forms.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from lmkiln.readers.passages import Ids
from lmkiln.store.tokens import PartIndex, id_type
from lmkiln.vocab.vocabulary import Vocabulary

Group = Sequence[Ids]


def write_groups(
    folder: Path, vocabulary: Vocabulary, groups: Iterable[tuple[str, Group]]
) -> dict[str, PartIndex]:
    counts, dtype = {"train": PartIndex(), "validation": PartIndex()}, id_type(len(vocabulary))
    with ExitStack() as stack:
        streams = {
            (part, suffix): stack.enter_context((folder / f"{part}.{suffix}").open("wb"))
            for part in counts
            for suffix in ("bin", "ends", "groups")
        }
        for part, forms in groups:
            index, ids = counts[part], np.concatenate(forms)
            ends = index.ids + np.cumsum([len(form) for form in forms])
            index.ids, index.documents = int(ends[-1]), index.documents + len(forms)
            index.groups += 1
            index.unknown += int((ids == vocabulary.unknown_id).sum())
            streams[part, "bin"].write(ids.astype(dtype).tobytes())
            streams[part, "ends"].write(ends.astype("<i8").tobytes())
            streams[part, "groups"].write(index.documents.to_bytes(8, "little"))
    return counts
