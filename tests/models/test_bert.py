import pytest
import torch
import transformers
from torch.nn import functional as F

import lmkiln
from lmkiln.models.io.folder import save_model
from lmkiln.models.packed import Packed
from lmkiln.ops.loss import IGNORED
from lmkiln.run.saved_model import find_model
from lmkiln.tokenizer.instructions import instruction_list


def unilm_mask(segments):
    levels = segments.cumsum(1)
    return torch.where(levels[:, None, None, :] <= levels[:, None, :, None], 0.0, -1e12)


def packed(ids, segments, lengths=None):
    """The first `lengths` tokens of each row, which see what `unilm_mask` lets them."""
    lengths = torch.tensor(lengths or [ids.size(1)] * len(ids))
    real = torch.arange(ids.size(1)) < lengths[:, None]
    visible = (unilm_mask(segments)[:, 0] == 0).sum(-1)
    batch = Packed.of_lengths(ids[real].numpy(), lengths.numpy())
    return batch._replace(token_types=segments[real], visible=visible[real])


def logits_of(model, ids, segments):
    hidden = model.head.before_output(model.backbone(packed(ids, segments)))
    return model.head.output(hidden).unflatten(0, ids.shape)


def vectors_of(model, batch):
    return model(batch._replace(wanted=batch.starts.to(model.device)))[0]


def test_the_converted_weights_give_the_originals_outputs(uniasm):
    folder, expected = uniasm
    batch, model = expected["batch"], find_model(folder).build()
    stock, loading = transformers.BertForPreTraining.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(loading.values())
    ids, segments = torch.tensor(batch["token_ids"]), torch.tensor(batch["segment_ids"])
    inputs = {"input_ids": ids, "token_type_ids": segments, "attention_mask": unilm_mask(segments)}
    for vectors in (vectors_of(model, packed(ids, segments)), stock.bert(**inputs).pooler_output):
        torch.testing.assert_close(vectors, torch.tensor(batch["embeddings"]), atol=3e-5, rtol=0)
    for logits in (logits_of(model, ids, segments), stock(**inputs).prediction_logits):
        for sample in batch["logits"]:
            found = logits[sample["row"], sample["position"], :32]
            torch.testing.assert_close(found, torch.tensor(sample["values"]), atol=3e-5, rtol=0)


def test_listings_have_the_originals_vectors_here_and_in_transformers(uniasm, shared_data):
    folder, expected = uniasm
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    stock = transformers.AutoModel.from_pretrained(folder)
    paths = [shared_data / "uniasm/out-elfedit-gcc-o0" / x["file"] for x in expected["functions"]]
    found, wanted = list(lmkiln.load(folder).embed(paths)), expected["functions"]
    texts = [" ".join(x["tokens"]) for x in found]
    inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    assert inputs.input_ids.tolist() == [x["token_ids"] for x in wanted]
    ours, theirs = (torch.tensor([x["embedding"] for x in each]) for each in (found, wanted))
    torch.testing.assert_close(stock(**inputs).pooler_output, theirs, atol=3e-5, rtol=0)
    fits = [len(x["tokens"]) <= 254 for x in found]  # The original cuts the others short.
    assert fits == [True, True, False]
    torch.testing.assert_close(ours[fits], theirs[fits], atol=3e-5, rtol=0)


def test_unknown_tokens_are_attended_to(uniasm, shared_data, reference, tmp_path):
    wanted, data = uniasm[1]["function_with_unknowns"], shared_data / "uniasm"
    lines = (data / "vocab.txt").read_text().splitlines()[: wanted["vocabulary_lines"]]
    (tmp_path / "vocab.txt").write_text("\n".join(lines))
    model = lmkiln.load(reference / "uniasm/weights.h5", vocab=tmp_path / "vocab.txt")
    (found,) = model.embed(data / "out-elfedit-gcc-o0" / wanted["file"])
    assert found["embedding"] == pytest.approx(wanted["embedding"], abs=3e-5)


def test_a_target_token_changes_no_earlier_output_and_not_the_vector(random_model):
    model, segments = random_model(family="bert"), (torch.arange(16) >= 6).long()[None]
    ids = torch.randint(50, (1, 16))
    for position in range(6, 16):
        other = ids.clone()
        other[0, position] = (ids[0, position] + 1) % 50
        before, after = (logits_of(model, x, segments)[0] for x in (ids, other))
        assert torch.equal(before[:position], after[:position])
        assert not torch.equal(before[position], after[position])
        assert torch.equal(*(vectors_of(model, packed(x, segments)) for x in (ids, other)))


def test_sequences_of_any_lengths_have_the_loss_and_gradients_of_transformers(
    random_model, tmp_path, device
):
    model, lengths = random_model(family="bert", context=70), [70, 5, 33, 17, 16, 40]
    save_model(tmp_path / "model", model, instruction_list(map(str, range(40))))
    stock = transformers.BertForPreTraining.from_pretrained(tmp_path / "model")
    positions, ends = torch.arange(70), torch.tensor(lengths)[:, None]
    ids, segments = torch.randint(5, 50, (6, 70)), (positions >= ends // 2).long()
    targets = torch.randint(50, (6, 70)).masked_fill((positions >= ends) | (segments == 0), IGNORED)
    direction, inputs = torch.randn(6, 32), (ids, unilm_mask(segments), segments)

    wanted = stock.bert(*inputs).pooler_output
    logits = stock(*inputs).prediction_logits
    wanted_loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    (wanted_loss + (wanted * direction).sum()).backward()
    batch, targets = packed(ids, segments, lengths), targets[positions < ends]
    predicting = (targets != IGNORED).nonzero().flatten()
    batch = batch._replace(wanted=torch.cat([batch.starts, predicting])).to(device)
    vectors, loss = model.to(device)(batch, targets[predicting].to(device))
    (loss + (vectors.cpu() * direction).sum()).backward()

    torch.testing.assert_close((vectors.cpu(), loss.cpu()), (wanted, wanted_loss))
    torch.testing.assert_close(vectors_of(model, batch).cpu(), wanted)
    stored = {model.stored_name(name): x.grad.cpu() for name, x in model.named_parameters()}
    gradients = model.hf_views(stored)
    for name, weight in stock.named_parameters():
        if weight.grad is not None:
            torch.testing.assert_close(gradients[name], weight.grad, atol=1e-4, rtol=1e-4)
