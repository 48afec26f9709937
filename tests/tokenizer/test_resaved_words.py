import json

import pytest
import transformers

import lmkiln
from lmkiln.tokenizer.load import Listing, load_tokenizer


@pytest.mark.parametrize("vocab", ["words", "bpe"])
def test_a_t5_that_transformers_saved_again_predicts_the_same(tmp_path, vocab):
    rows = [{"input": f"w{n % 9}#w{n % 7}", "output": f"w{n % 20}"} for n in range(100)]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = lmkiln.pretrain(data, out=tmp_path / "run", recipe="seq2seq", vocab=vocab, steps=2)
    for kind in (transformers.AutoModelForSeq2SeqLM, transformers.AutoTokenizer):
        kind.from_pretrained(run.path / "model").save_pretrained(tmp_path / "again")
    ours, theirs = (lmkiln.load(x).predict(data, top_k=3) for x in (run, tmp_path / "again"))
    assert list(theirs) == list(ours)


def test_repeated_words_and_words_that_spell_special_tokens_keep_their_ids(tmp_path):
    (tmp_path / "list.txt").write_text("kiln\nclay\nkiln\npad\nglaze\n")
    listing = Listing(separator="#", reserved=["pad", "sep", "unk"])
    words = load_tokenizer(str(tmp_path / "list.txt"), listing)
    words.save(tmp_path / "saved")
    (tmp_path / "saved/words.txt").unlink()
    found = load_tokenizer(str(tmp_path / "saved"))
    assert found.encode("kiln#clay#pad#sep#glaze#new") == [5, 4, 6, 2, 7, 2]
    assert found.unsampled_ids == words.unsampled_ids
