"""The report of a training run."""

from evo_attack.report.parts import Chapter, Picture, Section, command
from evo_attack.results import plots
from evo_attack.results.training import EPOCH_COLUMNS, epoch_rows, final_verdict, with_start
from evo_attack.storage.folder import RunFolder


def training_chapter(folder: RunFolder) -> Chapter:
    record, history = folder.record(), folder.rows("history.csv")
    summary = record["summary"]
    verdict = [
        *final_verdict(summary),
        f"Epoch {summary['best_epoch']} of {summary['epochs']} was kept. On "
        f"{summary['held_out']:,} held-out images it is right on "
        f"{summary['clean_accuracy']:.1%}, and on "
        f"{summary['pgd_accuracy']:.1%} under {record['method']['judging_steps']} steps of "
        f"PGD at eps {summary['eps']:.4g}.",
        "Those images chose the epoch, so judge the model on others: evo-attack compare.",
    ]
    plot = plots.accuracy_against_epochs(
        with_start(history, summary["before"]), summary["best_epoch"]
    )
    plot.savefig(folder.file("accuracy.png"), dpi=120)
    section = Section(
        "Accuracy by epoch",
        "",
        EPOCH_COLUMNS,
        epoch_rows(history, summary),
        [Picture.of_plot(plot, "Accuracy against epochs")],
    )
    repeat = command(
        "train", [record["model"]], record["images"], record["method"], record["settings"]
    )
    return Chapter(f"Training: {summary['mode']}", verdict, summary["notes"], [section], [repeat])
