"""`benday train --plot`: what is drawn, when, and what is refused."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image

import benday
from benday.tools.checkpointing import Checkpoints
from benday.tools.plot import picture
from benday.tools.plot.curves import Curve, read_curves
from benday.tools.plot.drawing import render
from command_models import save_classifier
from commands import benday_command, save_network
from sampling import sampled
from training_models import mpiexec

BASE = "train net.onnx --data data.npz --loss cross-entropy --threads 1 -o tuned.onnx"
USUAL_LOG = "tuned.checkpoint.safetensors.plot-log"
DIVERGING = "--optimizer sgd --lr 30 --weight-decay 1 --epochs 50"
X = np.random.default_rng(1).standard_normal((80, 8), np.float32)
LABELS = X[:, :3].argmax(1)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_network("net.onnx")
    np.savez("data.npz", x=X, labels=LABELS)


@pytest.fixture
def figures(monkeypatch):
    """Those that are drawn. Their layout takes most of the time, and is left out."""
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    return drawn


def train(flags):
    return benday_command(*f"{BASE} {flags}".split())


def panel(figure, name):
    (found,) = (each for each in figure.axes if each.get_ylabel() == name)
    return found


def line(figure, name, label=""):
    return next(x for x in panel(figure, name).lines if x.get_label().startswith(label)).get_data()


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def texts(path):
    return [each.text for each in ElementTree.parse(path).iterfind(".//{*}text")]


def test_the_lines_are_the_runs_numbers(figures):
    flags = "--epochs 3 --batch-size 16 --validation 0.2 --metric accuracy --metric f1"
    outcome = train(f"{flags} --lr 0.1 --schedule linear --plot run.png --json").json
    (figure,), history = figures, outcome["history"]
    assert (outcome["plot"], figure.get_suptitle()) == (
        "run.png",
        "tuned.onnx: finished, at step 12",
    )
    steps, losses = line(figure, "loss", "training")
    np.testing.assert_array_equal(steps, np.arange(1, 13))
    np.testing.assert_allclose(losses.reshape(3, 4).mean(1), [x["loss"] for x in history])
    np.testing.assert_allclose(line(figure, "learning rate"), [steps, 0.1 * (13 - steps) / 12])
    for name in ("loss", "accuracy", "f1"):
        expected = [[4, 8, 12], [x[f"validation_{name}"] for x in history]]
        np.testing.assert_array_equal(line(figure, name, "validation"), expected)


def test_metrics_of_the_training_data_are_named_so(figures):
    (epoch,) = train("--metric f1 --plot run.png --json").json["history"]
    np.testing.assert_array_equal(line(figures[0], "f1", "training"), [[3], [epoch["f1"]]])


def test_a_plot_changes_neither_the_model_nor_the_checkpoint(figures):
    train("--epochs 2")
    before = contents()
    train("--epochs 2 --plot run.png")
    assert contents().items() > before.items()


def test_the_star_is_at_the_epoch_whose_weights_are_kept(figures):
    np.savez("noisy.npz", x=X, labels=np.where(np.arange(80) % 4, LABELS, (LABELS + 1) % 3))
    flags = "--validation noisy.npz --lr 0.01 --epochs 99 --patience 2 --plot run.png --json"
    epochs = len(train(flags).json["history"])
    kept = benday.checkpoint_facts("tuned.checkpoint.safetensors")["run"]["best_loss"]
    star = line(figures[0], "loss", f"best: epoch {epochs - 2},")
    np.testing.assert_array_equal(star, [[3 * (epochs - 2)], [kept]])
    assert "stopped early" in figures[0].get_suptitle()


@pytest.mark.parametrize(("stop", "log"), [(3, ""), (4, "--log run.csv")])
def test_an_interrupted_run_is_drawn_and_then_resumed_whole(stop, log, figures, monkeypatch):
    flags, after_step = (
        f"--epochs 3 --validation data.npz --plot run.png {log}",
        Checkpoints.after_step,
    )

    def interrupted(self):
        if self._session.steps == stop:
            signal.raise_signal(signal.SIGTERM)
        after_step(self)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "after_step", interrupted)
        assert train(flags).status == 128 + signal.SIGTERM
    assert "lacks" not in train(f"{flags} --resume").err
    train(flags)
    stopped, resumed, unbroken = figures
    assert stopped.get_suptitle() == f"tuned.onnx: interrupted, at step {stop}"
    losses = np.array(line(unbroken, "loss"))
    np.testing.assert_array_equal(line(stopped, "loss"), losses[:, :stop])
    for label in ("training", "validation", "best"):
        np.testing.assert_array_equal(line(resumed, "loss", label), line(unbroken, "loss", label))


def test_a_part_without_the_option_leaves_no_gap(figures):
    train("--plot run.png")
    train("--resume --epochs 2")
    assert train("--resume --plot again.png").status == 0
    np.testing.assert_array_equal(line(figures[1], "loss")[0], np.arange(1, 7))


def test_another_runs_steps_are_never_drawn(figures):
    train("--epochs 2 --plot run.png")
    train("--lr 0.1 --log other.csv")
    assert "nothing to plot" in train("--resume --plot run.png").err
    assert "lacks 3 earlier step(s)" in train("--resume --epochs 2 --plot run.png").err
    train("--start-from tuned.checkpoint.safetensors --plot run.png")
    train("--resume --epochs 2 --plot run.png")
    drawn = [line(figure, "loss")[0].tolist() for figure in figures[1:]]
    assert drawn == [[4, 5, 6], [7, 8, 9], [7, 8, 9, 10, 11, 12]]


@pytest.mark.parametrize("flags", ["--plot run.png", "--log other.csv", ""])
def test_an_earlier_log_with_the_checkpoints_name_is_kept(flags, figures):
    train("--checkpoint run --log run.csv")
    earlier = Path("run.csv").read_bytes()
    assert train(f"--checkpoint run --lr 0.1 {flags}").status == 0
    assert Path("run.csv").read_bytes() == earlier


@pytest.mark.parametrize("is_link", [False, True])
def test_a_users_file_in_the_place_of_the_own_log_is_kept(is_link, figures):
    text = "step,epoch,loss,rate\n1,1,2,3\n" if is_link else "text,label\nfine,1\n"
    Path("mine.csv").write_text(text)
    (os.symlink if is_link else os.rename)("mine.csv", USUAL_LOG)
    assert "would be overwritten" in train("--plot run.png").err
    assert (train("").status, train("--log other.csv --plot run.png").status) == (0, 0)
    assert Path(USUAL_LOG).read_text() == text


def test_a_run_that_diverges_is_drawn_to_its_last_step(figures):
    outcome = train(f"{DIVERGING} --plot run.png")
    assert (outcome.status, "not finite" in outcome.err) == (1, True)
    log = pd.read_csv(USUAL_LOG)
    np.testing.assert_allclose(line(figures[0], "loss"), [log["step"], log["loss"]], 1e-12)
    assert panel(figures[0], "loss").get_yscale() == "log"
    assert figures[0].get_suptitle() == f"tuned.onnx: failed, at step {len(log)}"


def test_a_long_run_is_drawn_on_the_way(figures, monkeypatch):
    monkeypatch.setattr(picture, "_INTERVAL_SECONDS", 0)
    train("--plot run.png")
    assert figures[0].get_suptitle() == "tuned.onnx: so far, at step 1"


def test_a_plot_that_cannot_be_written_costs_no_model_and_hides_no_error(figures, monkeypatch):
    def fail(path):
        raise benday.InputError("the disk is full")

    monkeypatch.setattr(picture, "replaced", fail)
    monkeypatch.setattr(picture, "_INTERVAL_SECONDS", 0)
    outcome = train("--plot run.png")
    assert (outcome.status, "the disk is full" in outcome.err) == (1, True)
    assert os.path.exists("tuned.onnx")
    outcome = train(f"{DIVERGING} --plot run.png")
    assert "no new plot: the disk is full" in outcome.err
    assert "InputError: the loss is not finite" in outcome.err


@pytest.mark.parametrize(
    ("name", "start"),
    sampled(
        [("a.PNG", b"\x89PNG"), ("a.jpg", b"\xff\xd8"), ("a.pdf", b"%PDF"), ("a.webp", b"RIFF")], 2
    ),
)
def test_the_ending_chooses_the_format(name, start):
    assert train(f"--plot {name}").status == 0
    assert Path(name).read_bytes().startswith(start)


def test_names_stay_text_whatever_matplotlib_is_set_to():
    Path("matplotlibrc").write_text("text.usetex: True\nbackend: TkAgg\n")
    name = r"$\bad{$<&名.onnx"
    command = [sys.executable, "-m", "benday", *BASE.split(), "-o", name, "--plot", "run.svg"]
    environment = os.environ | {"MPLBACKEND": "absent", "DISPLAY": ""}
    job = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (job.returncode, "Warning" in job.stderr) == (0, False), job.stderr
    assert f"{name}: finished, at step 3" in texts("run.svg")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--plot run.txt", ".png, .svg, .pdf"),
        ("--plot run", ".png, .svg, .pdf"),
        ("--plot absent/run.png", "check that its folder exists"),
        ("--plot folder.png", "it is a folder"),
        ("--plot data.png", "would be overwritten"),
        ("--plot net.png", "would be overwritten"),
        ("--plot run.png --log run.png", "would be overwritten"),
        ("--plot run.png --checkpoint run.png", "would be overwritten"),
        (f"--log {USUAL_LOG}", "the log that is kept for --plot"),
        ("--plot old.png --metric f2", "no metric"),
    ],
)
def test_a_mistake_is_refused_before_any_training(flags, cause):
    os.mkdir("folder.png")
    os.link("data.npz", "data.png")
    os.link("net.onnx", "net.png")
    Path("old.png").write_text("an earlier picture")
    before, outcome = contents(), train(flags)
    assert (outcome.status, contents()) == (1, before)
    assert cause in outcome.err


def test_a_plot_does_not_go_among_the_images(figures):
    save_classifier("classifier")
    for name in ("cats", "dogs"):
        os.makedirs(f"pets/{name}")
        Image.new("RGB", (8, 8)).save(f"pets/{name}/1.png")
    command = ["train", "classifier", "--data", "pets", "--new-head", "-o", "tuned", "--plot"]
    for name in ("1.png", "new.png"):
        assert "whose images are read" in benday_command(*command, f"pets/cats/{name}").err
    assert benday_command(*command, "tuned/run.png").status == 0
    assert os.path.exists("tuned/run.png")
    assert figures[0].get_suptitle().startswith("tuned: finished")


def test_only_a_plot_needs_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "benday.tools.plot.drawing")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    before, outcome = contents(), train("--plot run.png")
    assert (outcome.status, contents()) == (1, before)
    assert "install benday[plot]" in outcome.err
    assert train("").status == 0


@pytest.mark.whole
def test_rank_0_alone_draws_and_is_waited_for_when_all_fail():
    script = (
        "import os, sys\n"
        "if os.environ['PMI_RANK'] == '1': sys.modules['matplotlib'] = None\n"
        "from benday.tools.cli import main; main()"
    )
    job = mpiexec(2, "-c", script, *f"{BASE} {DIVERGING} --plot run.svg".split())
    assert (job.returncode != 0, "not finite" in job.stderr) == (True, True)
    assert f"tuned.onnx: failed, at step {len(pd.read_csv(USUAL_LOG))}" in texts("run.svg")


def test_a_million_steps_keep_their_spikes_and_means(figures):
    steps, losses = np.arange(1.0, 1_000_001), np.random.default_rng(0).uniform(1, 2, 1_000_000)
    losses[[123_456, 654_321, 777_777]] = 9, 0.5, np.nan
    render({"loss": Curve(steps, losses), "rate": Curve(steps, 1 / steps)}, "", 0, 1000, "png")
    at, drawn = line(figures[0], "loss", "training")
    assert len(at) <= 2002
    assert {1, 123_457, 654_322, 1_000_000} <= set(at)
    np.testing.assert_array_equal(drawn, losses[at.astype(int) - 1])
    means = [x.reshape(50, -1).mean(1) for x in (steps, losses)]
    np.testing.assert_allclose(line(figures[0], "loss", "mean of 20,000"), means)


@pytest.mark.filterwarnings("error")
def test_values_that_no_axis_can_show_are_crosses(monkeypatch):
    Path("log.csv").write_text(
        "step,epoch,loss,rate,validation_loss,validation_perplexity\n"
        "1,1,3e38,0,nan,inf\n2,2,1e-30,0,0.5,1e308\n\n3,3,1,0,inf,nan\n4,4,1,0,0.5,nan\n5"
    )
    drawn, savefig = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda x, *file, **more: (drawn.append(x), savefig(x, *file, **more))
    )
    render(read_curves(Path("log.csv"), range(9)), "", 0, 1, "svg")
    assert line(drawn[0], "loss", "NaN")[0].tolist() == [1, 3]
    assert line(drawn[0], "perplexity", "NaN")[0].tolist() == [1, 2, 3, 4]
    np.testing.assert_array_equal(line(drawn[0], "loss", "best: epoch 2"), [[2], [0.5]])
