#!/usr/bin/env python3
"""Renders a tmux pane as a PNG. Needs Pillow, pyte and the DejaVu fonts.

tmux new -d -s shot -x 120 -y 36 'COLORTERM=truecolor stalltop demo'
tmux capture-pane -t shot -p -e -N | assets/screenshot.py screen.png
"""

import argparse
import re
import sys

import pyte
from PIL import Image, ImageDraw, ImageFont

WIDTH, HEIGHT, MARGIN, FONT_SIZE = 9, 19, 10, 15
DARK, LIGHT = "#15171c", "#dfe2e8"
BASIC = {"brown": "#c4a000", "blue": "#3465a4", "cyan": "#06989a", "green": "#4e9a06", "white": "#d3d7cf"}
BLOCKS = "▁▂▃▄▅▆▇█"


def colour(name: str, default: str) -> str:
    if name == "default":
        return default
    return f"#{name}" if re.fullmatch("[0-9a-f]{6}", name) else BASIC.get(name, name.removeprefix("bright"))


def parse(capture: str) -> pyte.Screen:
    lines = capture.splitlines()
    screen = pyte.Screen(max(len(re.sub("\x1b\\[[0-9;]*m", "", line)) for line in lines), len(lines))
    pyte.Stream(screen).feed("\r\n".join(lines))
    return screen


def render(screen: pyte.Screen, ink: str, paper: str) -> Image.Image:
    image = Image.new("RGB", (screen.columns * WIDTH + 2 * MARGIN, screen.lines * HEIGHT + 2 * MARGIN), paper)
    draw = ImageDraw.Draw(image)
    fonts = [ImageFont.truetype(f"DejaVuSansMono{weight}.ttf", FONT_SIZE) for weight in ("", "-Bold")]
    for row in range(screen.lines):
        for column in range(screen.columns):
            cell = screen.buffer[row][column]
            front, back = colour(cell.fg, ink), colour(cell.bg, paper)
            if cell.reverse:
                front, back = back, front
            left, top = MARGIN + column * WIDTH, MARGIN + row * HEIGHT
            right, bottom = left + WIDTH - 1, top + HEIGHT - 1
            draw.rectangle((left, top, right, bottom), back)
            # Terminals draw blocks themselves too, because a font's leave gaps.
            if cell.data and cell.data in BLOCKS:
                draw.rectangle((left, bottom + 1 - HEIGHT * (BLOCKS.index(cell.data) + 1) // 8, right, bottom), front)
            elif cell.data == "▏":
                draw.line((left, top, left, bottom), front)
            else:
                draw.text((left, top), cell.data, front, fonts[cell.bold and cell.data.isascii()])
            if cell.underscore:
                draw.line((left, bottom - 1, right, bottom - 1), front)
    return image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    parser.add_argument("--light", action="store_true", help="dark text on white")
    arguments = parser.parse_args()
    screen = parse(sys.stdin.read())
    render(screen, *((DARK, "#ffffff") if arguments.light else (LIGHT, DARK))).save(arguments.output, optimize=True)


if __name__ == "__main__":
    main()
