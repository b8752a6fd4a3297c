#!/usr/bin/env python3
"""Records the README's animation: runs the demo in tmux, presses keys, and draws each screen.

assets/animate.py target/release/stalltop assets/demo.gif
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

from PIL import Image
from screenshot import DARK, LIGHT, parse, render

COLUMNS, ROWS = 104, 30
SECONDS_PER_FRAME = 1.0
# The keys to press, and the number of frames to take after them.
SCRIPT: list[tuple[list[str], int]] = [
    ([], 5),
    (["f", "Enter"], 3),
    (["2"], 1),
    (["x"], 2),
    (["x", "m"], 2),
    (["Escape"], 0),
    (["C"], 2),
    (["5"], 2),
    (["9"], 2),
]


def tmux(socket: Path, *arguments: str) -> str:
    command = ["tmux", "-u", "-S", str(socket), *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def record(stalltop: Path, socket: Path) -> list[Image.Image]:
    size = ["-x", str(COLUMNS), "-y", str(ROWS)]
    tmux(socket, "new-session", "-d", *size, "env", "COLORTERM=truecolor", "LANG=C.UTF-8", str(stalltop), "demo")
    screens = []
    try:
        for keys, frames in SCRIPT:
            for key in keys:
                tmux(socket, "send-keys", key)
                time.sleep(0.2)
            for _ in range(frames):
                time.sleep(SECONDS_PER_FRAME)
                screens.append(tmux(socket, "capture-pane", "-p", "-e", "-N"))
    finally:
        tmux(socket, "send-keys", "q")
    # Drawing comes last, so that it takes no CPU from the demo.
    return [render(parse(screen), LIGHT, DARK) for screen in screens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stalltop", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        frames = record(arguments.stalltop.resolve(), Path(folder) / "tmux")
    first, *rest = (frame.quantize(96, Image.Quantize.FASTOCTREE) for frame in frames)
    first.save(arguments.output, save_all=True, append_images=rest, duration=1000 * SECONDS_PER_FRAME, loop=0)


if __name__ == "__main__":
    main()
