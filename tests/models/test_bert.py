import pytest
import torch
import transformers
from torch.nn import functional as F

import lmkiln
from lmkiln.models.io.folder import save_model
from lmkiln.ops.loss import IGNORED
from lmkiln.ops.ragged import Ragged
from lmkiln.run.saved_model import find_model
from lmkiln.tokenizer.instructions import instruction_list


def unilm_mask(segments):
    levels = segments.cumsum(1)
    return torch.where(levels[:, None, None, :] <= levels[:, None, :, None], 0.0, -1e12)


def logits_of(model, ids, segments):
    ragged = Ragged(segments.cumsum(1), [ids.size(1)] * len(ids))
    hidden = model.for_head(model.hidden_states(ids, segments, ragged))
    return model.head(hidden).unflatten(0, ids.shape)


def test_the_converted_weights_give_the_originals_outputs(uniasm):
    folder, expected = uniasm
    batch, model = expected["batch"], find_model(folder).build()
    stock, loading = transformers.BertForPreTraining.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(loading.values())
    ids, segments = torch.tensor(batch["token_ids"]), torch.tensor(batch["segment_ids"])
    inputs = {"input_ids": ids, "token_type_ids": segments, "attention_mask": unilm_mask(segments)}
    for vectors in (model(ids, segments, [256] * 8)[0], stock.bert(**inputs).pooler_output):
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
    for place in range(6, 16):
        other = ids.clone()
        other[0, place] = (ids[0, place] + 1) % 50
        before, after = (logits_of(model, x, segments)[0] for x in (ids, other))
        assert torch.equal(before[:place], after[:place])
        assert not torch.equal(before[place], after[place])
        assert torch.equal(model(ids, segments, [16])[0], model(other, segments, [16])[0])


def test_rows_of_any_lengths_have_the_loss_and_gradients_of_transformers(
    random_model, tmp_path, device
):
    model, lengths = random_model(family="bert", context=70), [70, 5, 33, 17, 16, 40]
    save_model(tmp_path / "model", model, instruction_list(map(str, range(40))))
    stock = transformers.BertForPreTraining.from_pretrained(tmp_path / "model")
    places, ends = torch.arange(70), torch.tensor(lengths)[:, None]
    ids, segments = torch.randint(5, 50, (6, 70)), (places >= ends // 2).long()
    targets = torch.randint(50, (6, 70)).masked_fill((places >= ends) | (segments == 0), IGNORED)
    direction, inputs = torch.randn(6, 32), (ids, unilm_mask(segments), segments)

    wanted = stock.bert(*inputs).pooler_output
    logits = stock(*inputs).prediction_logits
    wanted_loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    (wanted_loss + (wanted * direction).sum()).backward()
    rows = ids.to(device), segments.to(device), lengths
    vectors, loss = model.to(device)(*rows, targets.to(device))
    (loss + (vectors.cpu() * direction).sum()).backward()

    torch.testing.assert_close((vectors.cpu(), loss.cpu()), (wanted, wanted_loss))
    torch.testing.assert_close(model(*rows)[0].cpu(), wanted)
    gradients = model.hf_views({name: x.grad.cpu() for name, x in model.named_parameters()})
    for name, weight in stock.named_parameters():
        if weight.grad is not None:
            torch.testing.assert_close(gradients[name], weight.grad, atol=1e-4, rtol=1e-4)
