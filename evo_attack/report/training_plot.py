"""A training run's accuracies, epoch by epoch."""

from evo_attack.report.figures import new_axes, save_figure
from evo_attack.runs.folder import RunFolder


def write_accuracy_plot(folder: RunFolder) -> None:
    history = folder.rows("history.csv")
    epochs = [int(line["epoch"]) for line in history]
    axes = new_axes("Epoch", "Held-out accuracy (%)")
    for name, label in (("clean", "clean"), ("fgsm", "under FGSM"), ("pgd", "under PGD")):
        rates = [100 * float(line[f"{name}_accuracy"]) for line in history]
        axes.plot(epochs, rates, marker="o", markersize=4, label=label)
    axes.axvline(folder.record()["summary"]["best_epoch"], color="grey", ls=":", label="kept")
    axes.set_ylim(-2, 102)
    axes.locator_params(axis="x", integer=True)
    save_figure(axes, folder.file("accuracy.png"))
