"""The report of a training run."""

from evo_attack.report.parts import Chapter, Picture, Section
from evo_attack.results import plots
from evo_attack.results.commands import command
from evo_attack.results.rounds import ROUND_COLUMNS, round_rows, rounds_verdict
from evo_attack.results.training import EPOCH_COLUMNS, epoch_rows, final_verdict, with_start
from evo_attack.storage.folder import RunFolder
from evo_attack.whitebox.training_settings import Training


def training_chapter(folder: RunFolder) -> Chapter:
    record, history = folder.record(), folder.rows("history.csv")
    summary = record["summary"]
    rounds = summary["rounds"]
    verdict = [
        *rounds_verdict(rounds, Training(**record["method"])),
        *final_verdict(summary),
        f"Epoch {summary['best_epoch']} of {summary['epochs']} was kept. On "
        f"{summary['held_out']:,} held-out images it is right on "
        f"{summary['clean_accuracy']:.1%}, and on "
        f"{summary['pgd_accuracy']:.1%} under {record['method']['judging_steps']} steps of "
        f"PGD at eps {summary['eps']:.4g}.",
    ]
    sections = []
    if rounds:
        picture = Picture.of_plot(plots.fooled_against_rounds(rounds), "Classes fooled by round")
        text = "The median is of the confidence reached, and the queries are one run's."
        sections = [Section("Fooling by round", text, ROUND_COLUMNS, round_rows(rounds), [picture])]
    else:
        verdict += [
            "Those images chose the epoch, so judge the model on others: evo-attack compare."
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
    title = f"Training: {summary['mode']}"
    return Chapter(title, verdict, summary["notes"], [*sections, section], [repeat])
