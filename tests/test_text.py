"""Language models and the tagger: their data, their metrics, and text as people save it."""

import math
import unicodedata

import numpy as np
import pytest
import torch

import lockstep
from bench.language_ddp import vocabulary_of, words_in
from harness import Run, assert_close
from task_cases import Case
from task_models import Transformer

SAVED = {
    "byte-order mark and CRLF": lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "blank lines and stray spaces": lambda text: ("\n\n" + text.replace("\n", " \n") + "\n\n").encode(),
}


def one_epoch(run):
    """Each field of all samples, in file order."""
    batches = run.batches(shuffle=False, train_steps=None, num_epochs=1)
    return [torch.cat(field) for field in zip(*batches, strict=True)]


def ids_of(case, split="train"):
    vocabulary = vocabulary_of(words_in(case.data / "wiki.train.tokens"))
    return [vocabulary[word] for word in words_in(case.data / f"wiki.{split}.tokens")]


@pytest.mark.parametrize("name", ["transformer", "tagger"])
def test_text_as_people_save_it_reads_like_clean_text(name, tmp_path):
    case = Case(name, tmp_path)
    clean = case.run().train()
    texts = {path: path.read_text() for path in case.data.iterdir()}
    for save in SAVED.values():
        for path, text in texts.items():
            path.write_bytes(save(text))
        run = case.run().train()
        assert_close(run.weights(), clean.weights(), 0)
        assert "café" in (run.folder / "export/latest/vocab.txt").read_text().split()

    for path, text in texts.items():
        path.write_bytes(text.encode("cp1252"))
    case.run().attempt().expect(2, case.data, "this line is not UTF-8", "--encoding")
    assert_close(case.run(encoding="windows-1252").train().weights(), clean.weights(), 0)


def test_every_token_is_a_target_once_and_perplexity_is_per_token(tmp_path):
    case = Case("transformer", tmp_path)
    ids = ids_of(case)
    assert (len(ids) - 1) % 6 != 0
    for split in ("valid", "test"):
        (case.data / f"wiki.{split}.tokens").write_text((case.data / "wiki.train.tokens").read_text())
    run = case.run()
    inputs, targets = one_epoch(run)
    assert targets[targets >= 0].tolist() == ids[1:]
    assert inputs[targets >= 0].tolist() == ids[:-1]

    model = case.twin(run)
    model.load_state_dict(run.weights())
    result = run.lines("eval")[-1]
    assert result["count"] == len(ids) - 1
    assert result["perplexity"] == pytest.approx(math.exp(model.loss(inputs, targets).item()))


def test_bert_hides_four_fifths_of_its_targets_and_others_each_epoch(tmp_path):
    ids = np.random.default_rng(0).integers(1000, size=8000)
    np.save(tmp_path / "train.npy", ids)
    flags = dict(
        experiment="bert", width=8, num_layers=1, feed_forward_size=8, sequence_length=40, vocab_size=1000
    )
    run = Run(
        tmp_path / "run", datadir=tmp_path, mode="train", shuffle=False, batch_size=200, num_epochs=2, **flags
    )
    (inputs, targets), (_, later) = run.batches()
    text, chosen = torch.from_numpy(ids).view(200, 40), targets >= 0
    assert chosen.sum(1).tolist() == [6] * 200
    assert torch.equal(targets[chosen], text[chosen])
    assert torch.equal(inputs[~chosen], text[~chosen])
    assert (inputs[chosen] == 1000).double().mean() == pytest.approx(0.8, abs=0.04)
    assert (inputs[chosen] == text[chosen]).double().mean() == pytest.approx(0.1, abs=0.03)
    assert (chosen & (later >= 0)).sum() < 0.25 * chosen.sum()


def test_token_files_train_like_their_text(tmp_path):
    case = Case("transformer", tmp_path)
    expected = case.run().train().weights()
    np.save(case.data / "train.npy", np.array(ids_of(case), np.int32))
    np.array(ids_of(case, "valid"), np.uint16).tofile(case.data / "val.bin")
    assert_close(case.run().train().weights(), expected, 0)
    np.array([*ids_of(case, "valid"), 99], np.uint16).tofile(case.data / "val.bin")
    assert len(case.run().train().weights()["decoder.bias"]) == 100
    case.run(vocab_size=5).attempt().expect(2, "train.npy: token", "5 ids")
    np.save(case.data / "train.npy", np.zeros(50))
    case.run().attempt().expect(2, "train.npy", "integers")


def test_our_loss_kernel_trains_a_large_vocabulary_alike(tmp_path):
    np.save(tmp_path / "train.npy", np.random.default_rng(0).integers(2500, size=200))
    case, flags = Case("bert", tmp_path), dict(datadir=tmp_path, vocab_size=2500, mode="train")
    assert_close(case.run(**flags).train().weights(), case.run(**flags, own_kernels=False).train().weights())


def test_an_imported_language_model_trains_like_the_built_in_one(tmp_path):
    case = Case("transformer", tmp_path)
    model = Transformer(max(ids_of(case)) + 1, 8, 12, 0).double()
    lockstep.export(model, torch.zeros(2, 6, dtype=torch.long), tmp_path / "lm.pt2")
    shape = dict.fromkeys(
        ["width", "feed_forward_size", "num_layers", "num_heads", "sequence_length", "dropout"]
    )
    imported = case.run(model=tmp_path / "lm.pt2", **shape)
    first = Run(tmp_path / "first", **imported.options | {"lr": 0}).train()
    assert_close(imported.train(2).weights(), case.run(init_checkpoint=first.folder).train().weights())

    lockstep.export(torch.nn.Linear(6, 3), torch.zeros(2, 6), tmp_path / "other.pt2")
    case.run(model=tmp_path / "other.pt2", **shape).attempt().expect(2, "logits [batch, length, ids]")


class Mixing(torch.nn.Module):
    def __init__(self, ids, causal):
        super().__init__()
        self.embed, self.causal = torch.nn.Embedding(ids, ids), causal

    def forward(self, ids):
        x = self.embed(ids)
        return x.cumsum(1) if self.causal else x + 1e-3 * x.mean(1, keepdim=True)


def imported_run(case, model, **flags):
    lockstep.export(model, torch.zeros(2, 6, dtype=torch.long), case.folder / "lm.pt2")
    return Run(
        case.folder / "run",
        task="transformer",
        model=case.folder / "lm.pt2",
        datadir=case.data,
        train_steps=1,
        **flags,
    )


def test_a_language_model_that_sees_the_future_is_refused(tmp_path):
    case = Case("transformer", tmp_path)
    run = imported_run(case, Mixing(max(ids_of(case)) + 1, causal=False))
    run.attempt(2).expect(2, "depends on the tokens after it", "--task bert")
    run.train(task="bert")


def test_raw_text_is_not_numbered_for_a_pretrained_model_in_silence(tmp_path):
    run = imported_run(Case("transformer", tmp_path), Mixing(50, causal=True))
    run.attempt().expect(2, "its own tokenizer", "--vocab_size 50")
    run.train(vocab_size=50)


def test_a_vocab_file_numbers_the_words(tmp_path):
    case = Case("transformer", tmp_path)
    known = ["<unk>", "<eos>", "<mask>", "mat", "café", "the"]
    (tmp_path / "words.txt").write_bytes("\r\n".join(known).encode("utf-8-sig"))
    inputs, targets = one_epoch(case.run(vocab_file=tmp_path / "words.txt"))
    words = words_in(case.data / "wiki.train.tokens")
    assert inputs[targets >= 0].tolist() == [known.index(word) if word in known else 0 for word in words][:-1]


def test_the_mask_token_hides_targets_in_rows_of_ids(tmp_path):
    ids = np.random.default_rng(0).integers(10, 50, size=(100, 6))
    np.save(tmp_path / "train.npy", np.asfortranarray(ids))
    small = dict(width=8, num_layers=1, feed_forward_size=8, sequence_length=6, mask_fraction=0.5)
    run = Run(tmp_path / "run", experiment="bert", datadir=tmp_path, mode="train", mask_token=4, **small)
    inputs, targets = one_epoch(run)
    assert torch.equal(torch.where(targets >= 0, targets, inputs), torch.from_numpy(ids))
    assert (inputs[targets >= 0] == 4).double().mean() == pytest.approx(0.8, abs=0.08)
    assert len(run.weights()["decoder.bias"]) == 50


def test_conll_2003_has_its_splits_for_extensions(tmp_path):
    case = Case("tagger", tmp_path)
    expected = case.run().train()
    for old, new in (("train.txt", "eng.train"), ("dev.txt", "eng.testa")):
        (case.data / old).rename(case.data / new)
    assert case.run().train().column("loss", "eval") == expected.column("loss", "eval")


def test_fine_tuning_keeps_the_vocabulary_of_its_weights(tmp_path):
    case = Case("bert", tmp_path)
    pretrained = case.run().train()
    (case.data / "wiki.train.tokens").write_text("mat mat mat quickly dog\n" * 9)
    words = (pretrained.folder / "export/latest/vocab.txt").read_text().split()
    for weights in (pretrained.folder, pretrained.checkpoints()[-1]):
        inputs, targets = one_epoch(case.run(init_checkpoint=weights))
        assert [words[i] for i in torch.where(targets >= 0, targets, inputs)[0]] == ["mat"] * 3 + [
            "quickly",
            "<unk>",
            "<eos>",
        ]


@pytest.mark.parametrize(("name", "file"), [("transformer", "wiki.train.tokens"), ("tagger", "train.txt")])
def test_weights_keep_their_numbering_when_the_training_text_changes(name, file, tmp_path):
    case = Case(name, tmp_path)
    run = case.run().train()
    expected = run.column("loss", "eval")[-1]
    with (case.data / file).open("a") as text:
        text.write("\n" + "42 C I-X\n" * 200)
    assert run.train(mode="eval").column("loss", "eval")[-1] == expected
    assert case.run(init_checkpoint=run.folder, lr=0).train().column("loss", "eval")[-1] == expected

    words = (run.folder / "export/latest/vocab.txt").read_text().split()
    (tmp_path / "reversed.txt").write_text("\n".join(words[::-1]))
    run.attempt(mode="eval", vocab_file=tmp_path / "reversed.txt").expect(2, "another vocabulary")


def test_a_new_tag_needs_a_new_head(tmp_path):
    case = Case("tagger_crf", tmp_path)
    run = case.run(init_checkpoint=case.run().train().folder)
    with (case.data / "train.txt").open("a") as text:
        text.write("\ncat NEW O\n")
    run.attempt().expect(2, "no tag 'NEW'", "'*s.column2'")
    assert len(run.train(init_exclude="*s.column2").weights()["heads.column2.bias"]) == 4


def test_text_that_is_cut_within_a_character_is_named(tmp_path):
    case = Case("transformer", tmp_path)
    (case.data / "wiki.train.tokens").write_bytes("café au lait\ndéjà".encode()[:-1])
    case.run().attempt().expect(2, "wiki.train.tokens:2", "not UTF-8")


def spans_of(tags):
    """Of a sentence of O, B-X and I-X."""
    starts = [
        i for i, tag in enumerate(tags) if tag == "B-X" or (tag == "I-X" and (i == 0 or tags[i - 1] == "O"))
    ]
    return {(i, next((j for j in range(i + 1, len(tags)) if tags[j] != "I-X"), len(tags))) for i in starts}


def f1_of(predicted, actual):
    return 200 * len(predicted & actual) / (len(predicted) + len(actual))


def test_the_crf_decodes_the_best_of_all_paths_and_f1_counts_them(tmp_path):
    case = Case("tagger_crf", tmp_path)
    (case.data / "dev.txt").write_text((case.data / "train.txt").read_text())
    run = case.run(word_dropout=0, lr=0.1)
    batch = one_epoch(run)
    model = case.twin(run)
    model.load_state_dict(run.weights())
    names = (run.folder / "export/latest/tags-column3.txt").read_text().split()

    words, spans, greedy_differs = [set(), set()], [set(), set()], False
    for number, (head, emissions, wanted) in enumerate(model.sentences(*batch)):
        if head == "column3":
            path = model.crfs[head].decode(emissions)
            greedy_differs |= not torch.equal(path, emissions.argmax(1))
            for side, tags in enumerate((path, wanted)):
                words[side] |= {(number, i, names[tag]) for i, tag in enumerate(tags)}
                spans[side] |= {(number, span) for span in spans_of([names[tag] for tag in tags])}
    assert greedy_differs
    result = run.lines("eval")[-1]
    by_tag = [f1_of(*({word for word in side if word[2] == name} for side in words)) for name in names]
    assert result["column3/accuracy"] == pytest.approx(f1_of(*words))
    assert result["column3/f1"] == pytest.approx(sum(by_tag) / 3)
    assert 0 < result["column3/span_f1"] == pytest.approx(f1_of(*spans))
    assert result["loss"] == pytest.approx(model.loss(*batch).item())


UNIVERSAL = """# sent_id = 1
1-2\tdon't\t_\t_\t_\t_\t_\t_\t_\t_
1\tdo\tdo\tAUX\tVB\t_\t0\troot\t_\t_
2\tn't\tnot\tPART\tRB\t_\t1\tadvmod\t_\t_
2.1\tgo\tgo\tVERB\tVB\t_\t_\t_\t_\t_
3\t# 1\t#\tSYM\tNN\t_\t1\tobj\t_\t_
"""


def test_conllu_skips_ranges_cuts_long_sentences_and_misses_unseen_tags(tmp_path):
    (tmp_path / "x-train.conllu").write_text(UNIVERSAL)
    (tmp_path / "x-test.conllu").write_text(UNIVERSAL.replace("SYM", "NEW"))
    run = Run(
        tmp_path / "run",
        experiment="tagger",
        datadir=tmp_path,
        sequence_length=2,
        num_epochs=30,
        word_dropout=0,
    )
    result = run.train().lines("eval")[-1]
    assert (run.folder / "export/latest/tags-upos.txt").read_text() == "AUX\nPART\nSYM\n"
    assert (result["count"], result["correct"]) == (3, 2)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("train.conllu", UNIVERSAL + "4\tshort\tline\n", ["train.conllu:7", "10 columns, not 3"]),
        ("train.conllu", UNIVERSAL.replace("3\t#", "x\t#"), ["train.conllu:6", "'x'"]),
        ("train.txt", "-DOCSTART- O\n\na O\n# O\nb\n", ["train.txt:5", "2 columns, not 1"]),
        ("train.txt", "\n\n", ["train.txt", "no sentences"]),
        ("notes.txt", "a O\n", ["no training file"]),
    ],
)
def test_a_malformed_line_is_named(name, text, words, tmp_path):
    (tmp_path / name).write_text(text)
    Run(tmp_path / "run", experiment="tagger", datadir=tmp_path, mode="train").attempt().expect(2, *words)


def test_the_tagger_passes_85_percent_on_held_out_english(real_data, tmp_path):
    run = Run(tmp_path / "run", experiment="tagger", datadir=real_data / "ud-english-ewt", num_epochs=4)
    run.attempt(2, mode="train_and_post_eval", target_accuracy=85).expect(
        0, "en_ewt-ud-test.conllu is held out"
    )
    assert run.column("count", "eval") == [25094]
