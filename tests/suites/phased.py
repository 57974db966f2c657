"""Jobs with several phases. Each runs as a script, `python phased.py NAME`, or under `watch()`."""

import collections
import copy
import ctypes
import io
import itertools
import multiprocessing
import os
import signal
import sys
import time

import numpy as np
import torch
from torch import nn

torch.set_num_threads(1)  # A process that is forked after OpenMP's threads have started hangs.
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


def parts(width=2000):
    model = nn.Linear(16, width)
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def train(model, optimizer, steps=150, rows=2):
    for _ in range(steps):
        batch = torch.ones(rows, 16)
        optimizer.zero_grad()
        model(batch[:2]).square().mean().backward()
        optimizer.step()  # culprit: step


@torch.no_grad()
def predict(model, batches=40):
    """Returns 20 MB."""
    outputs = []
    for _ in range(batches):
        outputs.append(model(torch.ones(64, 16)))  # culprit: outputs
    return outputs


def validation_keeps_its_outputs(epochs=2):
    model, optimizer = parts()
    kept = []
    for _ in range(epochs):
        train(model, optimizer)
        with torch.no_grad():
            for _ in range(40):
                kept.append(model(torch.ones(64, 16)))  # culprit: validation_keeps_its_outputs


def five_validations_keep_theirs():
    validation_keeps_its_outputs(5)


def validations_keep_theirs_for_ever():
    validation_keeps_its_outputs(10_000)


def validation_writes_to_a_buffer():
    model, optimizer = parts()
    written = io.BytesIO()
    for _ in range(2):
        train(model, optimizer)
        with torch.no_grad():
            for _ in range(200):
                output = model(torch.ones(64, 16))
                written.write(output.numpy())  # culprit: validation_writes_to_a_buffer


def results_are_kept_after_the_loop():
    model, optimizer = parts()
    history = []
    for _ in range(2):
        train(model, optimizer)
        history.append(predict(model))  # culprit: results_are_kept_after_the_loop


def one_function_trains_and_validates():
    model, optimizer = parts()
    seen = {"train": [], "val": []}
    for _ in range(2):
        for phase, batches in (("train", 150), ("val", 40)):
            model.train(phase == "train")
            for _ in range(batches):
                with torch.set_grad_enabled(phase == "train"):
                    output = model(torch.ones(2 if phase == "train" else 64, 16))
                if phase == "train":
                    optimizer.zero_grad()
                    output.mean().backward()
                    optimizer.step()
                else:
                    seen[phase].append(output)  # culprit: one_function_trains_and_validates


def validation_leaks_natively():
    model, optimizer = parts(20_000)  # It frees more as the job ends than a step leaks.
    for _ in range(2):
        train(model, optimizer)
        with torch.no_grad():
            for _ in range(40):
                model(torch.ones(1, 16))
                libc.malloc(1_000_000)


def prediction_keeps_graphs():
    model, optimizer = parts()
    train(model, optimizer)
    model.eval()
    kept = []
    for _ in range(200):
        kept.append(model(torch.ones(8, 16)).tanh().sum())  # culprit: prediction_keeps_graphs


def prediction_sums_graphs():
    model, optimizer = parts()
    train(model, optimizer)
    total = 0
    for _ in range(200):
        total += model(torch.ones(8, 16)).tanh().sum()  # culprit: prediction_sums_graphs


def trials_are_kept():
    best = {}

    def trial(number):
        model, optimizer = parts(10_000)
        train(model, optimizer, 20)
        best[number] = model, optimizer  # culprit: trials_are_kept

    for number in range(16):
        trial(number)


def the_first_loop_leaks():
    model, optimizer = parts()
    kept = []
    for _ in range(300):
        model(torch.ones(2, 16)).mean().backward()
        optimizer.step()
        kept.append(torch.ones(25_000))  # culprit: the_first_loop_leaks
    train(model, optimizer, 700)


def each_prompt_is_kept():
    model, kept = nn.Linear(4, 4), []
    with torch.no_grad():
        for _ in range(100):
            for _ in range(256):
                model(torch.ones(4))
            kept.append(torch.ones(250_000))  # culprit: each_prompt_is_kept


def transforms_are_no_steps():
    model, transform, kept = nn.Linear(4, 4), nn.Identity(), []

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 32 * 300

        def __getitem__(self, index):
            return transform(torch.ones(4))

    with torch.no_grad():
        for batch in torch.utils.data.DataLoader(Samples(), 32):
            model(batch)
            kept.append(torch.ones(25_000))  # culprit: transforms_are_no_steps


def layers_are_no_steps():
    model, kept = nn.Sequential(*(nn.Identity() for _ in range(32))), []
    for _ in range(300):
        model.forward(torch.ones(4))
        kept.append(torch.ones(25_000))  # culprit: layers_are_no_steps


def workers_keep_their_samples():
    class Samples(torch.utils.data.Dataset):
        def __init__(self, length):
            self.length, self.seen = length, []

        def __len__(self):
            return self.length

        def __getitem__(self, index):
            self.seen.append(torch.ones(5000))  # culprit: workers_keep_their_samples
            return torch.ones(16)

    loaders = [
        torch.utils.data.DataLoader(Samples(length), num_workers=1, persistent_workers=True)
        for length in (100, 50)
    ]
    model, optimizer = parts()
    for _ in range(6):
        for batch in loaders[0]:
            model(batch).mean().backward()
            optimizer.step()
        with torch.no_grad():
            for batch in loaders[1]:
                model(batch)


def validation_workers_keep_their_samples(epochs=2, key=lambda index: object()):
    class Samples(torch.utils.data.Dataset):
        def __init__(self):
            self.seen = {}

        def __len__(self):
            return 50

        def __getitem__(self, index):
            self.seen[key(index)] = torch.ones(100_000)
            return torch.ones(16)

    loader = torch.utils.data.DataLoader(Samples(), num_workers=1, persistent_workers=True)
    model, optimizer = parts()
    for _ in range(epochs):
        train(model, optimizer)
        with torch.no_grad():
            for batch in loader:
                model(batch)


def validation_workers_cache_their_samples():
    validation_workers_keep_their_samples(3, key=int)


def the_cache_of_validation_workers_fills_more_slowly():
    fetches = itertools.count()
    validation_workers_keep_their_samples(key=lambda index: next(fetches) % 82)


def forked_ranks_have_validation_workers():
    parts()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=validation_workers_keep_their_samples) for _ in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()


def one_trial():
    train(*parts(), 100)


def the_driver_keeps_results():
    parts()  # This imports what an optimizer needs, once for all trials.
    results = []
    for _ in range(4):
        child = multiprocessing.get_context("fork").Process(target=one_trial)
        child.start()
        child.join()
        results.append(torch.ones(10_000_000))  # culprit: the_driver_keeps_results


def the_driver_keeps_nothing():
    parts()
    for _ in range(4):
        child = multiprocessing.get_context("fork").Process(target=one_trial)
        child.start()
        child.join()
        torch.ones(10_000_000)


def killed_in_validation():
    model, optimizer = parts()
    train(model, optimizer)
    kept = []
    with torch.no_grad():
        for _ in range(150):
            kept.append(model(torch.ones(250, 16)))  # culprit: killed_in_validation
            time.sleep(0.01)
    time.sleep(0.3)
    os.kill(os.getpid(), signal.SIGKILL)


def a_buffer_fills():
    replay = np.zeros((100_000, 50_000), np.uint8)  # culprit: a_buffer_fills
    model, optimizer = parts()
    for step in range(600):
        replay[step] = 1
        train(model, optimizer, 1)


def the_last_results_replace_the_former(epochs=2):
    model, optimizer = parts()
    for _ in range(epochs):
        train(model, optimizer)
        latest = predict(model, 200)
    assert latest


def the_best_weights_are_replaced():
    model, optimizer = parts(200_000)
    best = {}
    for _ in range(3):
        train(model, optimizer, 50)
        with torch.no_grad():
            for _ in range(10):
                model(torch.ones(1, 16))
        best["weights"] = copy.deepcopy(model.state_dict())


def the_last_five_are_kept():
    model, optimizer = parts()
    latest = collections.deque(maxlen=5)
    for _ in range(2):
        train(model, optimizer)
        latest.append(predict(model))


def the_last_million_outputs_are_kept():
    model, optimizer = parts()
    kept = []
    for _ in range(2):
        train(model, optimizer)
        with torch.no_grad():
            for _ in range(40):
                kept.append(model(torch.ones(64, 16)))  # culprit: the_last_million_outputs_are_kept
                del kept[:-1_000_000]


def features_are_collected_once():
    model, optimizer = parts()
    features = predict(model)
    train(model, optimizer, 300)
    assert len(features) == len(predict(model))


def folds_leave_garbage():
    for _ in range(4):
        fold = collections.OrderedDict(parts=parts(50_000))
        fold["itself"] = fold
        train(*fold["parts"], 100)
        predict(fold["parts"][0], 2)


def trials_get_wider():
    for width in (10_000, 40_000, 70_000, 100_000, 130_000):
        model, optimizer = parts(width)
        train(model, optimizer, 60)


def batches_get_larger():
    model, optimizer = parts()
    for rows in (100_000, 200_000, 300_000, 400_000):
        train(model, optimizer, 100, rows)


def batches_get_larger_and_another_loop_follows():
    model, optimizer = parts()
    for rows in (100_000, 200_000, 300_000, 400_000):
        for _ in range(100):
            batch = torch.ones(rows, 16)
            model(batch[:2]).mean().backward()
            optimizer.step()
    del batch
    train(model, optimizer, 600)


def each_epoch_loads_more_data():
    model, optimizer = parts()
    for millions in (5, 10, 15, 20):
        data = torch.ones(millions * 1_000_000)
        for _ in range(150):
            model(data[:16]).mean().backward()
            optimizer.step()


def each_epochs_data_keeps_the_former():
    model, optimizer = parts()
    former = None
    for _ in range(4):
        data = (former, torch.ones(5_000_000))
        former = data
        for _ in range(150):
            model(data[1][:16]).mean().backward()
            optimizer.step()


def the_best_results_and_the_last_are_kept():
    model, optimizer = parts()
    for epoch in range(3):
        train(model, optimizer)
        latest = predict(model, 200)
        if epoch != 1:
            best = latest
    assert best


def a_comprehension_collects_the_results():
    model, optimizer = parts()
    for _ in range(2):
        train(model, optimizer)
        with torch.no_grad():
            latest = [model(torch.ones(64, 16)) for _ in range(200)]
    assert latest


def results_are_dropped_before_each_validation():
    model, optimizer = parts()
    for _ in range(3):
        train(model, optimizer, 80)
        outputs = []
        with torch.no_grad():
            for _ in range(40):
                outputs.append(model(torch.ones(64, 16)))


def results_are_joined():
    model, optimizer = parts(4096)
    for _ in range(5):
        train(model, optimizer, 80)
        joined = torch.cat(predict(model, 25))
    return joined


def images_from_workers_get_larger():
    model, optimizer = parts()
    for size in (64, 128, 192, 256):
        images = torch.ones(1).expand(16 * 80, 3, size, size)
        for _batch in torch.utils.data.DataLoader(images, batch_size=16, num_workers=2):
            train(model, optimizer, 1)


def a_deque_will_not_fit():
    (model, optimizer), replay = parts(), collections.deque(maxlen=1_000_000)
    for _ in range(1000):
        replay.append(np.ones(50_000, np.uint8))
        train(model, optimizer, 1)


def a_teacher_is_part_of_the_step():
    (model, optimizer), teacher = parts(), nn.Linear(16, 2000).eval()
    for _ in range(300):
        with torch.no_grad():
            target = teacher(torch.ones(2, 16))
        for _ in range(2):
            (model(torch.ones(2, 16)) - target).square().mean().backward()
        optimizer.step()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
