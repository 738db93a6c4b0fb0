"""The training engines behind one interface: a function that takes a step and returns the loss."""

import contextlib
import functools
import os

import numpy as np

from benchmarks import models

RATE = 1e-4
PLAIN_RATE = 0.1
"""For the problems that take plain SGD."""


def takes_plain_steps(model):
    return model not in ("train-mlp", "train-cnn", "train-bert", "train-vit")


def benday_session(model, threads, **settings):
    import benday

    return benday.TrainingSession(
        models.path(model),
        loss=benday.CrossEntropy("logits", "labels"),
        optimizer=benday.SGD(PLAIN_RATE) if takes_plain_steps(model) else benday.AdamW(RATE),
        threads=threads,
        **settings,
    )


def torch_trainer(model, threads, wrap=lambda network: network, bfloat16=False):
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(models.FOLDER / "inductor"))
    import torch

    from benchmarks import networks

    torch.set_num_threads(threads)
    network = wrap(networks.build(model))
    if takes_plain_steps(model):
        optimizer = torch.optim.SGD(network.parameters(), PLAIN_RATE)
    else:
        optimizer = torch.optim.AdamW(network.parameters(), RATE, fused=True)
    autocast = torch.autocast("cpu", torch.bfloat16) if bfloat16 else contextlib.nullcontext()

    def step(feeds):
        x, labels = torch.from_numpy(feeds["x"]), torch.from_numpy(feeds["labels"])
        optimizer.zero_grad()
        with autocast:
            loss = torch.nn.functional.cross_entropy(network(x), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def open_trainer(engine, model, feeds, threads, bfloat16=False):
    if engine == "Benday":
        import benday

        options = benday.Options(precision="bfloat16") if bfloat16 else None
        return functools.partial(benday_session(model, threads, options=options).step, feeds)
    if engine == "PyTorch":
        return functools.partial(torch_trainer(model, threads, bfloat16=bfloat16), feeds)
    import torch

    return functools.partial(torch_trainer(model, threads, torch.compile, bfloat16), feeds)


def check_losses(losses, tolerance=1e-3):
    """Equal first losses show that the engines train the same weights in the same way."""
    for engine, values in losses.items():
        np.testing.assert_allclose(values, losses["PyTorch"], rtol=tolerance, err_msg=engine)
