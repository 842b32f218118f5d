"""A bare loss weighs as many as its batch has samples, however the batch was shaped."""

import logging

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, default_collate

import hookloop
from hookloop import Mean
from processes import on_ranks
from support import plugin, train

VALUES = [10.0, -1.0, -2.0, -3.0, 1.0, 2.0, 3.0, 4.0, -4.0, -5.0, -6.0, -7.0]
KEPT = [0, 4, 5, 6, 7]
MEAN_OF_KEPT = (10 + 1 + 2 + 3 + 4) / 5
PAIRS = [(torch.tensor([value]), torch.zeros(1)) for value in VALUES]
WITH_GAPS = [pair if pair[0] > 0 else None for pair in PAIRS]


def fit(data, loss, *plugins, collate=None, **options):
    """One step over all of `data`, and its validation, with a model that returns its input."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    task = hookloop.Task(model=model, train=data, val=data, collate=collate, loss=loss)
    sizes = {"batch_size": 12, "micro_batch_size": 4}
    is_dataset = hasattr(data, "__getitem__") or isinstance(data, IterableDataset)
    options = (sizes if is_dataset else {"accumulate": 3}) | options
    sections = {"optimizer": {"use": "sgd", "lr": 0}}
    return train(task, *plugins, steps=1, shuffle=False, sections=sections, **options)


def assert_mean(run, mean, samples):
    figures = [run.metrics[name] for name in ("train/loss", "train/grad_norm", "val/loss")]
    assert figures == pytest.approx([mean] * 3)
    assert run.counters["samples"] == samples


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def mean_of(model, values):
    return model(values.reshape(-1, 1)).mean()


def of_inputs(model, batch):
    return mean_of(model, batch[0]) if batch else 0 * model.weight.sum()


def of_listed(model, batch):
    values = [image.mean() for image in batch[0]] if batch else []
    return mean_of(model, torch.stack(values)) if values else Mean(0.0, 0)


def without_gaps(samples):
    kept = [sample for sample in samples if sample is not None]
    return default_collate(kept) if kept else None


def positive(samples):
    inputs, targets = default_collate(samples)
    return inputs[inputs[:, 0] > 0], targets[inputs[:, 0] > 0]


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def as_kind(kind, samples, collate):
    if kind == "loader":
        return {"data": DataLoader(samples, 4, collate_fn=collate)}
    return {"data": Stream(samples) if kind == "stream" else samples, "collate": collate}


@pytest.mark.parametrize("kind", ["indexed", "stream", "loader"])
@pytest.mark.parametrize(("samples", "collate"), [(WITH_GAPS, without_gaps), (PAIRS, positive)])
@pytest.mark.parametrize("loss", [of_inputs, nn.L1Loss()])
def test_a_collate_function_that_drops_samples(kind, samples, collate, loss, caplog):
    assert_mean(fit(loss=loss, **as_kind(kind, samples, collate)), MEAN_OF_KEPT, 5)
    assert not warnings_in(caplog)


def test_drops_in_workers_and_on_ranks():
    def job():
        run = fit(WITH_GAPS, nn.L1Loss(), collate=without_gaps, workers=1, micro_batch_size=3)
        assert_mean(run, MEAN_OF_KEPT, 5)

    on_ranks(2, job)


def test_a_dataset_that_leaves_out_samples_as_it_fetches_many():
    class Sparse(list):
        def __getitems__(self, indices):
            return [self[index] for index in indices if index in KEPT]

    assert_mean(fit(Sparse(PAIRS[:8]), nn.L1Loss()), MEAN_OF_KEPT, 5)


def drop_negative():
    inputs, targets = yield
    return inputs[inputs[:, 0] > 0], targets[inputs[:, 0] > 0]


@pytest.mark.parametrize("kind", ["indexed", "stream", "loader"])
def test_a_wrapper_that_drops_samples(kind, caplog):
    data = as_kind(kind, PAIRS, default_collate)["data"]
    run = fit(data, nn.L1Loss(), plugin(fetch_batch=drop_negative))
    assert_mean(run, MEAN_OF_KEPT, 5)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("by", ["gaps", "value", "wrapper"])
def test_the_indices_are_those_of_the_samples_that_are_left(by):
    seen = []
    watcher = plugin(on_batch_start=lambda run, batch: batch and seen.extend(run.batch_indices))
    if by == "wrapper":
        fit(PAIRS, of_inputs, watcher, plugin(fetch_batch=drop_negative))
    else:
        samples, collate = (WITH_GAPS, without_gaps) if by == "gaps" else (PAIRS, positive)
        fit(samples, of_inputs, watcher, collate=collate)
    assert seen == KEPT


TEN = [float(value) for value in range(1, 11)]
SEQUENCES = [torch.full((2 + place // 4 * 3,), value) for place, value in enumerate(TEN)]
IMAGES = [(torch.full((3, 2, 2), value), {"boxes": torch.ones(3, 4)}) for value in TEN]


def zipped(samples):
    return tuple(zip(*samples, strict=True))


LAYOUTS = {
    "sequence-first": (SEQUENCES, lambda samples: (pad_sequence(samples),), of_inputs),
    "views": (SEQUENCES, lambda samples: (torch.stack(samples * 2),), of_inputs),
    "packed": (SEQUENCES, lambda samples: (torch.cat(samples)[None],), of_inputs),
    "images and targets": (IMAGES, zipped, of_listed),
    "list of samples": (IMAGES, list, lambda model, batch: of_listed(model, zipped(batch))),
    "tuple of tensors": (SEQUENCES, tuple, lambda model, batch: of_listed(model, [batch])),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["indexed", "stream", "loader"])
def test_a_batch_whose_rows_are_not_its_samples(kind, layout, caplog):
    samples, collate, loss = LAYOUTS[layout]
    assert_mean(fit(loss=loss, **as_kind(kind, samples, collate)), 5.5, 10)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("by_wrapper", [False, True])
def test_samples_that_are_dropped_from_lists(by_wrapper):
    def small(samples):
        return zipped([sample for sample in samples if sample[0].mean() not in (2, 3, 4, 9)])

    def wrapper():
        return small(zipped((yield)))

    plugins = [plugin(fetch_batch=wrapper)] * by_wrapper
    run = fit(IMAGES, of_listed, *plugins, collate=zipped if by_wrapper else small)
    assert_mean(run, (1 + 5 + 6 + 7 + 8 + 10) / 6, 6)


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.T,
        lambda rows: rows.reshape(1, -1),
        lambda rows: rows.repeat(3, 1),
        lambda rows: rows[:, :1],
    ],
)
def test_a_wrapper_that_keeps_every_sample(change, caplog):
    def wrapper():
        return [change((yield)[0])]

    data = [(torch.full((2,), value),) for value in TEN]
    assert_mean(fit(data, of_inputs, plugin(fetch_batch=wrapper)), 5.5, 10)
    assert not warnings_in(caplog)


def test_a_loaders_joined_tokens_weigh_as_tokens():
    loader = DataLoader(SEQUENCES, 4, collate_fn=lambda samples: (torch.cat(samples),))
    assert_mean(fit(loader, of_inputs), torch.cat(SEQUENCES).mean().item(), 44)


def test_a_loader_whose_items_are_batches():
    items = [(torch.tensor(TEN[start : start + 4])[:, None],) for start in (0, 4, 8)]
    assert_mean(fit(DataLoader(items, 1, collate_fn=lambda one: one[0]), of_inputs), 5.5, 10)


SHARED = torch.eye(5)
WITH_EXTRAS = {
    "a shared graph": lambda rows: (rows, [SHARED]),
    "joined boxes": lambda rows: (rows, torch.ones(7, 5)),
}


@pytest.mark.parametrize("extra", WITH_EXTRAS)
@pytest.mark.parametrize("drops", [False, True])
def test_a_field_that_is_no_row_of_a_sample(extra, drops):
    def collate(samples):
        rows = [row for row, _ in samples if not (drops and row[0] in (2, 3))]
        return WITH_EXTRAS[extra](torch.stack(rows))

    run = fit([(torch.tensor([value]), SHARED) for value in TEN], of_inputs, collate=collate)
    assert_mean(run, *((50 / 8, 8) if drops else (5.5, 10)))


class OwnLoader:
    def __init__(self, samples, collate):
        self.batches = [collate(samples[start : start + 4]) for start in (0, 4, 8)]

    def __iter__(self):
        return iter(self.batches)


def test_another_loaders_images_and_targets(caplog):
    assert_mean(fit(OwnLoader(IMAGES, zipped), of_listed), 5.5, 10)
    assert not warnings_in(caplog)


def test_another_loaders_tuple_of_samples_is_named_once(caplog):
    loader = OwnLoader([image for image, _ in IMAGES], tuple)
    fit(loader, lambda model, batch: of_listed(model, [batch]))
    assert ["a list of samples" in message for message in warnings_in(caplog)] == [True]


def test_samples_in_pairs_are_all_there(caplog):
    run = fit(
        PAIRS, of_inputs, collate=lambda samples: (default_collate(samples)[0].view(2, 2, 1),)
    )
    assert (run.counters["samples"], warnings_in(caplog)) == (12, [])


def test_padded_tokens_that_are_packed_into_one_row_of_the_same_length(caplog):
    def pack(samples):
        return (torch.stack(samples)[:, :1].reshape(1, 4),)

    data = [torch.tensor([token, 0, 0, 0]) for token in range(1, 13)]
    assert_mean(
        fit(data, lambda model, batch: mean_of(model, 1.0 * batch[0]), collate=pack), 6.5, 12
    )
    assert not warnings_in(caplog)


def long_texts(texts):
    return (torch.tensor([[float(len(text))] for text in texts if len(text) > 1]),)


@pytest.mark.parametrize(
    ("loss", "texts", "warnings"),
    [
        (of_inputs, 8, 1),
        (of_inputs, 4, 0),  # One batch is the whole step and the whole validation.
        (lambda model, batch: Mean(of_inputs(model, batch), len(batch[0])), 8, 0),
    ],
)
def test_rows_that_may_be_fewer_samples_or_packed_ones(loss, texts, warnings, caplog):
    fit((["a", "bb", "ccc", "dd"] * 2)[:texts], loss, collate=long_texts)
    assert ["3 rows of 4 samples" in message for message in warnings_in(caplog)] == [
        True
    ] * warnings


def test_a_task_that_needs_no_batch_keeps_its_weight():
    run = fit([None] * 12, lambda model, _: 2 * model.weight.sum(), collate=lambda _: None)
    assert_mean(run, 2, 12)


def test_a_loss_that_fails_on_an_empty_batch_is_told_the_fix():
    with pytest.raises(TypeError) as caught:
        fit(WITH_GAPS, lambda model, batch: mean_of(model, batch[0]), collate=without_gaps)
    assert "return Mean(0.0, 0)" in "".join(caught.value.__notes__)
