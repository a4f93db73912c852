"""The report of a training run."""

from evo_attack.report.parts import Chapter, Picture, Section, command
from evo_attack.results import plots
from evo_attack.storage.folder import RunFolder


def training_chapter(folder: RunFolder) -> Chapter:
    record, history = folder.record(), folder.rows("history.csv")
    summary = record["summary"]
    verdict = [
        f"Epoch {summary['best_epoch']} of {summary['epochs']} was kept. On "
        f"{summary['held_out']:,} held-out images it is right on "
        f"{summary['clean_accuracy']:.1%}, and on "
        f"{summary['pgd_accuracy']:.1%} under {record['method']['judging_steps']} steps of "
        f"PGD at eps {summary['eps']:.4g}.",
        "Those images chose the epoch, so judge the model on others: evo-attack compare.",
    ]
    plot = plots.accuracy_against_epochs(history, summary["best_epoch"])
    plot.savefig(folder.file("accuracy.png"), dpi=120)
    rows = [
        [
            line["epoch"],
            f"{float(line['loss']):.3f}",
            *(f"{float(line[f'{n}_accuracy']):.1%}" for n in ("clean", "fgsm", "pgd")),
        ]
        for line in history
    ]
    section = Section(
        "Accuracy by epoch",
        "",
        ("Epoch", "Loss", "Clean", "FGSM", "PGD"),
        rows,
        [Picture.of_plot(plot, "Accuracy against epochs")],
    )
    repeat = command(
        "train", [record["model"]], record["images"], record["method"], record["settings"]
    )
    return Chapter(f"Training: {summary['mode']}", verdict, summary["notes"], [section], [repeat])
