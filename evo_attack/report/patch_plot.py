"""A universal patch's success against its area."""

from evo_attack.report.figures import new_axes, save_figure
from evo_attack.results import wilson_interval
from evo_attack.runs.folder import RunFolder


def write_area_plot(folder: RunFolder) -> None:
    curve = folder.record()["summary"]["success_by_area"]
    if not curve:
        return
    areas = [100 * point["area"] for point in curve]
    rates = [100 * point["fooled"] / point["attacked"] for point in curve]
    intervals = [wilson_interval(point["fooled"], point["attacked"]) or [] for point in curve]
    low, high = ([100 * interval[end] for interval in intervals] for end in (0, 1))
    axes = new_axes("Area of the patch (% of the image)", "Fooled (%)")
    axes.plot(areas, rates, marker="o", label=f"{curve[0]['attacked']} unseen images")
    axes.fill_between(areas, low, high, alpha=0.2, label="95% interval")
    axes.set(xlim=(0, None), ylim=(-2, 102))
    save_figure(axes, folder.file("success-by-area.png"))
