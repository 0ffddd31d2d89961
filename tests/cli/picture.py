"""Checks an expression about the picture in the file out, read as a person would: by its axes."""

import re
import sys
from xml.etree import ElementTree

UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "ms": 1e-3, "s": 1, "min": 60}

nodes = list(ElementTree.parse("out").getroot())
texts = [node.text for node in nodes if node.tag.endswith("}text")]
paths = {node.get("id"): node.get("d") for node in nodes if node.get("id")}


def place_on_axis(anchor, coordinate):
    """Gives the pixel of 0, and the pixels per byte or second."""
    ticks = [
        (float(re.findall(r"[\d.]+", nodes[i - 1].get("d"))[coordinate]), label.text)
        for i, label in enumerate(nodes)
        if nodes[i - 1].get("class") == "grid" and label.get("text-anchor") == anchor
    ]
    number, unit = ticks[-1][1].split()
    return ticks[0][0], (ticks[-1][0] - ticks[0][0]) / (float(number) * UNITS[unit])


def x_at(seconds):
    zero, scale = place_on_axis("middle", 0)
    return zero + seconds * scale


def edge(name):
    """Gives the steps of a band's top or of a line, as pixels across and whole MiB."""
    zero, scale = place_on_axis("end", 1)
    steps = re.findall(r"[MH](\d+)[ V]([\d.]+)", paths[name])
    return [(int(x), round((float(y) - zero) / scale / 2**20)) for x, y in steps]


def mib_at(seconds, *names):
    return [[mib for x, mib in edge(name) if x <= x_at(seconds)][-1] for name in names]


def marked(name, seconds):
    marks = re.findall(r"M(\d+) \d+h(\d+)", paths[name])
    return any(0 <= x_at(seconds) - int(x) <= int(width) for x, width in marks)


assert eval(f"({sys.argv[1]})"), texts
