"""The desktop app's targets, on a real X server with a 1366×768 monitor and an 800×600 SLM screen.

start   from starting `holo-lab` to the window's pixels on the screen
jobs    the longest gap between two iterations of the event loop, during each job
panel   the same for the whole panel's jobs and for ptychography
mouse   from each move of the server's mouse until the SLM's screen, read back, shows that move or a later one
traps   the same for one of ten traps, jumping and gliding
view    different frames of a whole 1280×1024 sensor that are painted each second
memory  resident memory while a spot is dragged in live mode

The camera is the simulated one, looking at what the SLM's screen is sent, and its arithmetic is counted against the
app. Each part runs in a fresh process.
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from holo_lab.ui.desktop.controller.page_id import PageId
from tests.support import xserver
from tests.support.x11_mouse import X11Mouse

MAX_STARTUP_S, MAX_STALL_S, MAX_LATENCY_S, MIN_FRAME_RATE_HZ, MAX_GROWTH_MB = 2.0, 0.1, 0.033, 30, 10
DRAG_SCHEDULES = ((20, 2), (60, 8), (125, 16))
"""(moves per second, revolutions of a circle of 120 moves)."""
MONITOR_WIDTH_PX = 1366
PROBE_ROW = (MONITOR_WIDTH_PX + 300, 300, 200, 1)
"""A row through the middle of the SLM's screen."""
SIMULATED_BENCH = """
[slm]
driver = "simulated"
[camera]
driver = "simulated"
"""
MIRRORED_BENCH = """
[slm]
driver = "screen"
[camera]
driver = "simulated"
[camera.options]
clock = "{clock}"
"""
STREAMING_BENCH = """
[slm]
driver = "screen"
[camera]
driver = "benchmarks.desktop:StreamingCamera"
[camera.options]
rate = {rate}
bit_depth = {bits}
"""


class StreamingCamera:
    """Delivers precomputed frames at a fixed rate."""

    sensor_shape = (1024, 1280)

    def __init__(self, rate, bit_depth):
        self.bit_depth, self._period_s = bit_depth, 1 / rate
        self._frames = np.random.default_rng(0).integers(
            0, 2**bit_depth, (7, *self.sensor_shape), f"u{-(-bit_depth // 8)}"
        )

    def set_roi(self, x, y, width, height):
        self._window = np.s_[y : y + height, x : x + width]

    def set_exposure(self, seconds):
        """Ignore the exposure: the frames are precomputed."""

    def grab(self):
        frame_index, elapsed_s = divmod(time.monotonic(), self._period_s)
        time.sleep(self._period_s - elapsed_s)
        return self._frames[int(frame_index) % len(self._frames)][self._window]

    def close(self):
        """There is nothing to release."""


def print_result(text, is_met):
    print(f"{text} ({'met' if is_met else 'MISSED'})", flush=True)


def create_process_pool():
    return ProcessPoolExecutor(1, get_context("spawn"))


@contextmanager
def open_app(workspace, bench_text):
    from PyQt6.QtCore import QSettings, Qt
    from PyQt6.QtWidgets import QApplication

    from holo_lab.ui.desktop.process_setup import configure_process
    from holo_lab.ui.desktop.shell.application import open_main_window
    from tests.support.gui_driver import GuiDriver

    workspace.mkdir(exist_ok=True)
    (workspace / "bench.toml").write_text(bench_text)
    application = QApplication.instance() or QApplication([])
    application.setAttribute(Qt.ApplicationAttribute.AA_DontUseNativeDialogs)
    with (
        tempfile.NamedTemporaryFile() as file,
        configure_process(),
        open_main_window(QSettings(file.name, QSettings.Format.IniFormat), workspace) as window,
    ):
        gui = GuiDriver(window)
        gui.wait_for_job()
        yield gui
        errors = [notification.text for notification in gui.notifications if notification.level == "error"]
        assert not errors, errors
        assert not {"torch", "matplotlib"} & sys.modules.keys(), "a job has imported a library of the worker process"
        window.force_close()
        gui.wait_until(lambda: not window.isVisible())


def measure_startup(directory, _):
    durations_s = []
    with closing(X11Mouse(os.environ["DISPLAY"])) as screen, tempfile.TemporaryDirectory() as temporary_directory:
        for index in range(5):
            command = [sys.executable, "-m", "holo_lab", "--workspace", f"{temporary_directory}/{index}"]
            start_s = time.monotonic()
            with subprocess.Popen(
                command, env=os.environ | {"XDG_CONFIG_HOME": f"{temporary_directory}/{index}"}
            ) as process:
                for is_ready in (_contains_window, _contains_spot):
                    while not is_ready(screen.read_pixels(400, 330, 500, 1).astype(int)):
                        assert process.poll() is None and time.monotonic() < start_s + 60
                        time.sleep(0.01)
                    durations_s.append(time.monotonic() - start_s)
                process.terminate()
            time.sleep(0.3)
    window_s, pattern_s = durations_s[::2], durations_s[1::2]
    text = f"start: window after {np.median(window_s):.2f} s, at worst {max(window_s):.2f} s of {len(window_s)} starts"
    print_result(f"{text}; a pattern on the camera after {np.median(pattern_s):.2f} s", max(window_s) <= MAX_STARTUP_S)


def _contains_window(pixels):
    return pixels.any()


def _contains_spot(pixels):
    return (pixels[..., 0] - pixels[..., 2] > 100).any()


class EventLoopMonitor:
    """Records the time of each iteration of the event loop."""

    def __init__(self, gui):
        from PyQt6.QtCore import Qt, QTimer

        self._gui, self.tick_times_s, self._timer = gui, [], QTimer(gui.window)
        self._timer.setTimerType(Qt.TimerType.PreciseTimer)
        self._timer.timeout.connect(lambda: self.tick_times_s.append(time.monotonic()))
        self._timer.start(2)
        self._collection_times_s = []
        gc.callbacks.append(lambda *_: self._collection_times_s.append(time.monotonic()))

    def measure_job(self, name, button, timeout_s=20):
        """Report the longest stall from pressing `button` until the result is shown. Cancel after `timeout_s`."""
        gui, tick_times_s = self._gui, self.tick_times_s
        gui.wait_seconds(0.2)
        tick_times_s[:] = [start_s := time.monotonic()]
        self._collection_times_s.clear()
        gui.click_button(button)
        gui.wait_until(lambda: not gui.controller.running_job or time.monotonic() > start_s + timeout_s, 2 * timeout_s)
        gui.controller.cancel_job()
        gui.wait_for_job()
        gui.wait_seconds(0.3)
        gap_s = np.diff(tick_times_s).max()
        collection_s = np.diff(self._collection_times_s[:])[::2].max(initial=0)
        print_result(
            f"jobs: {name}, {tick_times_s[-1] - start_s:.0f} s: longest gap {gap_s * 1e3:.0f} ms, "
            f"longest garbage collection {collection_s * 1e3:.0f} ms",
            gap_s < MAX_STALL_S,
        )


def measure_job_stalls(directory, _):
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        open_app(Path(temporary_directory), MIRRORED_BENCH.format(clock="virtual")) as gui,
    ):
        monitor = EventLoopMonitor(gui)
        measure_job, tick_times_s = monitor.measure_job, monitor.tick_times_s
        page = gui.show_page(PageId.BENCH)
        measure_job("connect", page.connect_button)
        measure_job("check the bench", page.check_button)
        measure_job("calibrate", gui.show_page(PageId.CALIBRATE).start_button, 600)
        page = gui.show_page(PageId.ACQUIRE)
        gui.type_value(page.pattern_count_box, 300)
        measure_job("acquire", page.start_button, 600)
        page = gui.show_page(PageId.TRAIN)
        for kind in ("cvae", "cgan", "cvae-forward"):
            gui.select_option(page.kind_combo, kind)
            gui.type_value(page.setting_boxes["epochs"], 2)
            measure_job(f"train {kind}", page.start_button, 600)
        gui.select_option(page.kind_combo, "fast")
        measure_job("train fast", page.start_button, 10)
        page = gui.show_page(PageId.DESIGN).hologram_controls
        measure_job("propose", page.propose_button)
        measure_job("refine", page.refine_button)
        page = gui.show_page(PageId.EVALUATE)
        gui.type_value(page.target_count_box, 3)
        measure_job("evaluate", page.start_button, 600)
        tick_times_s[:] = [time.monotonic()]
        gui.wait_seconds(5)
        print(
            f"jobs: none, in the 5 s after the report: longest gap {np.diff(tick_times_s).max() * 1e3:.0f} ms",
            flush=True,
        )
        measure_job("noisy square", page.noisy_square_button, 5)


def measure_whole_panel_stalls(directory, _):
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        open_app(Path(temporary_directory), SIMULATED_BENCH) as gui,
    ):
        measure_job = EventLoopMonitor(gui).measure_job
        measure_job("calibrate the whole panel", gui.show_page(PageId.WAVEFRONT).start_button, 600)
        page = gui.show_page(PageId.TRAPS)
        for box, value in (
            (page.array_tool.column_count_box, 40),
            (page.array_tool.row_count_box, 25),
            (page.array_tool.pitch_box, 18),
        ):
            gui.type_value(box, value)
        measure_job("place 1,000 traps", page.array_tool.create_array_button)
        measure_job("refine them", page.refine_button)
        gui.click_button(page.live_check_box)
        gui.type_value(page.array_tool.angle_box, 1)
        gui.click_button(page.array_tool.create_array_button)
        gui.select_tab(page.tool_tabs.tabBar(), page.move_tool.title)
        measure_job("move them", page.move_tool.move_button, 5)
        gui.select_tab(page.view_tabs.tabBar(), page.remote_tool.title)
        page.remote_tool.port_box.setValue(0)
        measure_job("remote control", page.remote_tool.enable_check_box, 3)
        page = gui.show_page(PageId.DESIGN).hologram_controls
        gui.select_option(page.method_combo, "free")
        measure_job("refine a free shape", page.refine_button)
        page = gui.show_page(PageId.PTYCHOGRAPHY)
        measure_job("scan an aperture", page.acquire_button, 600)
        measure_job("reconstruct", page.start_button, 10)
        page = gui.show_page(PageId.NETWORKS)
        measure_job("train cgan-fp", page.train_button, 10)


def calibrate_workspace(workspace):
    from holo_lab import Lab

    with Lab(workspace) as lab:
        if not lab.calibrations():
            lab.workspace.bench_file.write_text(MIRRORED_BENCH.format(clock="virtual"))
            lab.calibrate()


@contextmanager
def open_live_mode(directory):
    """Open a bench with real-time exposure and settling. Yield the driver, the page and a path through a spot."""
    with create_process_pool() as pool:
        pool.submit(calibrate_workspace, directory / "live").result()
    with open_app(directory / "live", MIRRORED_BENCH.format(clock="real")) as gui:
        page = gui.show_page(PageId.DESIGN)
        gui.run_job(gui.workspace_view.status_bar.connect_button)
        page.editor.set_design(page.editor.design.create_example(100))
        gui.wait_until(lambda: page.comparison.measured_nrmse)
        yield gui, page, _create_circle_path(page.canvas, _get_first_spot_xy(page, page.editor.design), 12)


def _get_first_spot_xy(page, design):
    return np.add(design.shapes[0].points[0], page.canvas.target_window[:2])


def _create_circle_path(canvas, through_xy, radius):
    angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    return [
        _map_to_screen(canvas, np.add(through_xy, (radius - radius * np.cos(a), radius * np.sin(a)))) for a in angles
    ]


def _map_to_screen(canvas, sensor_xy):
    position = canvas.mapToGlobal(canvas.map_to_widget(sensor_xy).toPoint())
    return position.x(), position.y()


def drag_along_path(circle, rate, revolution_count, probe_row=None):
    """Return each move's (time, position), and when each content of the screen's `probe_row` first appeared."""
    moves, first_seen_s = [], {}
    with closing(X11Mouse(os.environ["DISPLAY"])) as mouse:
        mouse.move_pointer(*circle[0])
        time.sleep(0.1)
        with mouse.hold_button():
            due_s = time.monotonic() + 0.1
            for position in [*circle[1:], circle[0]] * revolution_count + [None] * rate:
                while (now_s := time.monotonic()) < due_s:
                    if probe_row:
                        first_seen_s.setdefault(mouse.read_pixels(*probe_row)[0, :, 1].tobytes(), time.monotonic())
                    time.sleep(min(due_s - now_s, 0.001 if probe_row else 1))
                if position:
                    moves.append((time.monotonic(), position))
                    mouse.move_pointer(*position)
                due_s += 1 / rate
    return moves, first_seen_s


def measure_drawing_latency(directory, _):
    with open_live_mode(directory) as (gui, page, circle):
        holograms, set_result = [], page.hologram_controls.set_result

        def record_hologram(result):
            holograms.append((_extract_probe_row(result.levels), _get_first_spot_xy(page, page.solved_design)))
            set_result(result)

        page.hologram_controls.set_result = record_hologram
        _measure_latency("mouse", gui, page.canvas, circle, holograms)


def measure_trap_latency(directory, _):
    with open_live_mode(directory) as (gui, *_):
        page, lab = gui.show_page(PageId.TRAPS), gui.controller.lab
        gui.wait_until(lambda: page.panel)
        lab.panel.prepare_renderer()  # waits for the loading that the page has started
        gui.select_option(page.array_tool.kind_combo, "ring")
        gui.type_value(page.array_tool.trap_count_box, 10)
        gui.type_value(page.array_tool.radius_box, 100)
        gui.click_button(page.array_tool.create_array_button)
        gui.wait_until(lambda: page.result)
        circle, holograms, drag_traps = (
            _create_circle_path(page.canvas, page.editor.spots.xy[5], 25),
            [],
            lab.panel.drag,
        )

        def record_hologram(target, *args, **kwargs):
            drag_traps(target, *args, **kwargs)
            holograms.append((_extract_probe_row(lab.session.bench.levels), target.xy[5]))

        lab.panel.drag = record_hologram
        for name in ("traps, gliding", "traps, jumping"):
            _measure_latency(name, gui, page.canvas, circle, holograms)
            gui.click_button(page.glide_check_box)


def _extract_probe_row(levels):
    x, y, width, _ = PROBE_ROW
    return levels[y, x - MONITOR_WIDTH_PX : x - MONITOR_WIDTH_PX + width].tobytes()


def _measure_latency(name, gui, canvas, circle, holograms):
    """The caller appends each hologram's (probe row, target position) to `holograms` during the drag."""
    with create_process_pool() as pool:
        for rate, revolution_count in DRAG_SCHEDULES:
            holograms.clear()
            initial_frame_count = gui.controller.bench.frame_count
            future = pool.submit(drag_along_path, circle, rate, revolution_count, PROBE_ROW)
            gui.wait_until(future.done, 120)
            moves, first_seen_s = future.result()
            shown_s = np.full(len(moves), np.inf)
            for row, xy in list(holograms):
                if row in first_seen_s:
                    position = _map_to_screen(canvas, xy)
                    candidates = [
                        index
                        for index, (time_s, destination) in enumerate(moves)
                        if time_s < first_seen_s[row] and _is_same_position(destination, position)
                    ]
                    for index in candidates[-1:]:
                        shown_s[index] = min(shown_s[index], first_seen_s[row])
            delays = np.minimum.accumulate(shown_s[::-1])[::-1] - [time_s for time_s, _ in moves]
            median, p95 = np.percentile(delays, [50, 95], method="higher")
            seconds = len(moves) / rate
            print_result(
                f"{name}: {rate} moves/s, {len(moves)} moves: median {median * 1e3:.1f} ms, 95th percentile "
                f"{p95 * 1e3:.1f} ms; {len(holograms) / seconds:.0f} holograms/s, "
                f"{(gui.controller.bench.frame_count - initial_frame_count) / (seconds + 1.2):.0f} camera frames/s",
                p95 <= MAX_LATENCY_S,
            )


def _is_same_position(first, second):
    return max(abs(first[0] - second[0]), abs(first[1] - second[1])) <= 1


def measure_frame_rate(directory, _):
    from PyQt6.QtCore import QEvent, QObject

    class PaintCounter(QObject):
        def __init__(self, inspector):
            super().__init__(inspector)
            self._frame, self.times = None, []
            inspector.image_view.installEventFilter(self)

        def eventFilter(self, watched, event):
            if event.type() == QEvent.Type.Paint and self.parent().frame is not self._frame:
                self._frame = self.parent().frame
                self.times.append(time.monotonic())
            return False

    for rate, bits in ((30, 8), (30, 12), (60, 8), (60, 12)):
        with open_app(directory / "streaming", STREAMING_BENCH.format(rate=rate, bits=bits)) as gui:
            inspector = gui.show_page(PageId.CAMERA).inspector
            gui.click_button(gui.workspace_view.status_bar.connect_button)
            gui.answer_dialog("Run the drivers")
            gui.wait_until(lambda inspector=inspector: inspector.frame)
            gui.click_button(inspector.profile_check_box)
            counter = PaintCounter(inspector)
            gui.wait_seconds(8)
            frame_rate_hz = round((len(counter.times) - 1) / (counter.times[-1] - counter.times[0]), 1)
            print_result(
                f"view: {frame_rate_hz} frames/s of a camera's {rate}, at {bits} bits",
                round(frame_rate_hz) >= MIN_FRAME_RATE_HZ,
            )


def measure_memory_growth(directory, minutes):
    with open_live_mode(directory) as (gui, _, circle), create_process_pool() as pool:
        processes = os.getpid(), gui.controller.bench.slm._mirror.process.pid
        samples, start_s, shown = [], time.monotonic(), set()
        while (minute := (time.monotonic() - start_s) / 60) < minutes:
            gui.wait_until(pool.submit(drag_along_path, circle, 10, 1).done, 600)
            shown.add(gui.controller.bench.shown_at_s)
            samples.append((minute, *map(_read_resident_mb, processes)))
        assert len(shown) == len(samples), "the panel did not follow the mouse"
        times_min, app_mb, slm_mb = np.array(samples[len(samples) // 10 :]).T
        growth_mb = np.polyfit(times_min, app_mb + slm_mb, 1)[0] * 30
        print_result(
            f"memory: from minute {times_min[0]:.0f} to {minute:.0f}, "
            f"the app has {app_mb[0]:.1f} then {app_mb[-1]:.1f} MB and "
            f"the SLM's window {slm_mb[0]:.1f} then {slm_mb[-1]:.1f} MB; "
            f"the trend is {growth_mb:+.1f} MB in 30 minutes",
            growth_mb < MAX_GROWTH_MB,
        )


def _read_resident_mb(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


PARTS = {
    "start": measure_startup,
    "jobs": measure_job_stalls,
    "panel": measure_whole_panel_stalls,
    "mouse": measure_drawing_latency,
    "traps": measure_trap_latency,
    "view": measure_frame_rate,
    "memory": measure_memory_growth,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--minutes", type=float, default=30, help="of live mode, for memory")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep live mode's calibration here, for the next run")
    args = parser.parse_args()
    with xserver.start_xserver() as server, tempfile.TemporaryDirectory() as directory:
        environment = server.env
        os.environ.clear()
        os.environ.update(environment)
        for part in args.parts:
            with create_process_pool() as process:
                process.submit(PARTS[part], args.keep or Path(directory), args.minutes).result()


if __name__ == "__main__":
    main()
