"""The pages, in navigation order. Each is imported on its first use, which keeps it out of the start-up time."""

from dataclasses import dataclass
from pkgutil import resolve_name

from holo_lab.ui.desktop.controller.page_id import PageId
from holo_lab.ui.desktop.pages.base import Page


@dataclass(frozen=True)
class PageEntry:
    """A page's identifier, the `title` of its tab, and its `class_path`, as "module:class" within this package."""

    page_id: PageId
    title: str
    class_path: str

    def import_class(self) -> type[Page]:
        """Return the page's class."""
        return resolve_name(f"{__package__}.{self.class_path}")


@dataclass(frozen=True)
class NavigationSection:
    """An entry of the navigation list, with its pages in the order of their tabs."""

    title: str
    entries: tuple[PageEntry, ...]


SECTIONS = (
    NavigationSection(
        "Set up",
        (
            PageEntry(PageId.GUIDE, "Guide", "setup.guide:GuidePage"),
            PageEntry(PageId.BENCH, "Bench", "setup.bench:BenchPage"),
            PageEntry(PageId.CALIBRATE, "Calibrate", "calibrate:CalibratePage"),
            PageEntry(PageId.WAVEFRONT, "Whole panel", "whole_panel.wavefront:WavefrontPage"),
            PageEntry(PageId.PATTERNS, "Phase patterns", "whole_panel.patterns:PatternsPage"),
        ),
    ),
    NavigationSection("Camera", (PageEntry(PageId.CAMERA, "Camera", "camera:CameraPage"),)),
    NavigationSection("Traps", (PageEntry(PageId.TRAPS, "Traps", "traps.page:TrapsPage"),)),
    NavigationSection("Shapes", (PageEntry(PageId.DESIGN, "Shapes", "design.page:DesignPage"),)),
    NavigationSection(
        "Learned holograms",
        (
            PageEntry(PageId.ACQUIRE, "Acquire", "acquire:AcquirePage"),
            PageEntry(PageId.TRAIN, "Train", "train:TrainPage"),
            PageEntry(PageId.GENERATOR, "Live generator", "design.generator_page:GeneratorPage"),
            PageEntry(PageId.EVALUATE, "Evaluate", "evaluate:EvaluatePage"),
        ),
    ),
    NavigationSection(
        "Ptychography",
        (
            PageEntry(PageId.PTYCHOGRAPHY, "Reconstruct", "ptychography:PtychographyPage"),
            PageEntry(PageId.NETWORKS, "Networks", "ptychography_networks:NetworksPage"),
        ),
    ),
)


def locate_page(page_id: PageId) -> tuple[int, int]:
    """Return the section index and the tab index of `page_id` in `SECTIONS`."""
    return next(
        (section_index, tab_index)
        for section_index, section in enumerate(SECTIONS)
        for tab_index, entry in enumerate(section.entries)
        if entry.page_id is page_id
    )
