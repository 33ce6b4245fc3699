"""Clips of 8 frames with events drawn on them, and questions whose answers follow from the drawing."""

import itertools
import warnings
from functools import partial

import cv2
import numpy as np

import salicache
from salicache.evaluation.questions import Question
from salicache.video import SparseSamplesWarning

COLOURS = {"red": (225, 25, 25), "green": (25, 190, 40), "blue": (25, 60, 235), "yellow": (245, 225, 20)}
FRAMES, SIZE, _PAN = 8, 512, 40
# Each half has its own footage, by the seed of the events that are put on it.
HALVES = {
    "tuning": {1: ("bottles.mp4", "bunny.webm", "sign_book.mkv"), 2: ("bikes.mp4", "people-detection.gif", "nasa.mp4")},
    "reporting": {3: ("vtest.avi", "cockatoo.mp4", "box.mp4"), 4: ("coffee.mp4", "tree.avi", "cup.mp4")},
}
PHOTOS = {"cat": "chelsea.png", "coffee": "coffee.png", "rocket": "rocket.jpg", "astronaut": "astronaut.png"}
_NUMBERS = ("one", "two", "three", "four")
_WAYS = ("left", "right", "up", "down")
_CORNERS = {"square": [(-1, -1), (1, -1), (1, 1), (-1, 1)], "triangle": [(0, -1), (1, 1), (-1, 1)]}


def _backgrounds(generator, footage):
    coarse = generator.integers(70, 190, (12, 20, 1), np.uint8).repeat(3, -1)
    wide = cv2.resize(coarse, (SIZE + FRAMES * _PAN, SIZE), interpolation=cv2.INTER_CUBIC)
    yield np.stack([wide[:, frame * _PAN : frame * _PAN + SIZE] for frame in range(FRAMES)])
    for path in footage:
        with warnings.catch_warnings(action="ignore", category=SparseSamplesWarning):
            frames = salicache.read_video(path, FRAMES, decoder="cpu").frames
        yield np.stack([cv2.resize(frame, (SIZE, SIZE), interpolation=cv2.INTER_AREA) for frame in frames])


def _ball(frames, shown, colour, centre, radius):
    for frame in shown:
        cv2.circle(frames[frame], tuple(map(int, centre)), int(radius), COLOURS[colour], -1, cv2.LINE_AA)


def order(frames, colours, generator):
    """Both ends are asked for, so always naming one of the two colours gets half right."""
    times = generator.integers(1, 3), generator.integers(4, FRAMES - 1)
    radius, places = generator.integers(50, 85), generator.integers(110, SIZE - 110, (2, 2))
    for frame, colour, place in zip(times, colours, places[[0, generator.integers(2)]], strict=False):
        _ball(frames, [frame], colour, place, radius)
    ends = zip(("first", "last"), colours, strict=False)
    asked = [("order", f"What color is the {end} ball?", colour, tuple(COLOURS)) for end, colour in ends]
    one, other = pair = tuple(sorted(colours[:2], reverse=bool(generator.integers(2))))
    for end, colour in zip(("first", "last"), colours, strict=False):
        asked.append(("order by name", f"Which ball appears {end}, the {one} one or the {other} one?", colour, pair))
    return asked


def things(frames, colours, generator):
    """One frame shows some circles, and another a square and a triangle side by side."""
    counted, paired = generator.permutation(np.arange(1, FRAMES - 1))[:2]
    count = generator.integers(1, 5)
    for cell in generator.permutation(9)[:count]:
        _ball(frames, [counted], colours[0], np.array(divmod(cell, 3)) * 160 + generator.integers(80, 112, 2), 45)
    asked = [
        ("counting", f"How many {colours[0]} circles are there?", _NUMBERS[count - 1], _NUMBERS),
        ("colour", "What color are the circles?", colours[0], tuple(COLOURS)),
    ]
    shapes = generator.permutation(list(_CORNERS)).tolist()
    for side, left, shape, colour in zip(("left", "right"), (120, 392), shapes, colours[1:], strict=False):
        centre = np.array([left, 256]) + generator.integers(-1, 2, 2) * [20, 120]
        corners = centre + np.array(_CORNERS[shape]) * generator.integers(45, 75)
        cv2.fillPoly(frames[paired], [corners.astype(np.int32)], COLOURS[colour], cv2.LINE_AA)
        asked += [
            ("colour", f"What color is the {shape}?", colour, tuple(COLOURS)),
            ("place", f"What color is the shape on the {side}?", colour, tuple(COLOURS)),
            ("presence", f"Which {colour} shape is in the video?", shape, ("circle", *_CORNERS, "star")),
        ]
    return asked


def motion(frames, colours, generator):
    """Over three frames one ball crosses the picture, and another stays where it is."""
    way = _WAYS[generator.integers(len(_WAYS))]
    start, lanes = generator.integers(1, FRAMES - 3), generator.permutation([130, 382])
    for frame, along in enumerate([90, 256, 422][:: 1 if way in ("right", "down") else -1], start):
        for colour, place in zip(colours, [(along, lanes[0]), (256, lanes[1])], strict=False):
            _ball(frames, [frame], colour, place[:: 1 if way in _WAYS[:2] else -1], 55)
    one, other = pair = tuple(generator.permutation(colours[:2]).tolist())
    return [
        ("motion", f"In which direction does the {colours[0]} ball move?", way, _WAYS),
        ("motion", f"Which ball moves, the {one} one or the {other} one?", colours[0], pair),
    ]


def photo(frames, colours, generator, folder):
    """One frame shows a photograph, which unlike a drawn shape has no striking colour."""
    name, side = list(PHOTOS)[generator.integers(len(PHOTOS))], generator.integers(150, 220)
    picture = cv2.imread(str(folder / PHOTOS[name]), cv2.IMREAD_COLOR_RGB)
    frame, (top, left) = generator.integers(1, FRAMES - 1), generator.integers(0, SIZE - side, 2)
    frames[frame, top : top + side, left : left + side] = cv2.resize(
        picture, (side, side), interpolation=cv2.INTER_AREA
    )
    return [("photo", "What is in the small photo in the video?", name, tuple(PHOTOS))]


_AT_CHANCE = ("motion", "order by name")  # for the unpruned model, on the tuning half


def clips(half, folder, every_kind=False):
    """Yields (frames, questions)."""
    drawings = [("order", order, 32), ("things", things, 18), ("motion", motion, 12)]
    drawings.append(("photo", partial(photo, folder=folder), 16))
    for seed, footage in HALVES[half].items():
        backgrounds = list(_backgrounds(np.random.default_rng(seed), [folder / name for name in footage]))
        for title, drawing, count in drawings:
            generator = np.random.default_rng([seed, *title.encode()])
            for number, background in zip(range(count), itertools.cycle(backgrounds)):
                frames, name = background.copy(), f"{seed}/{title}-{number}"
                asked = drawing(frames, generator.permutation(list(COLOURS)).tolist(), generator)
                if asked := [each for each in asked if every_kind or each[0] not in _AT_CHANCE]:
                    yield frames, [Question(name, f"{q} Answer with one word.", a, c, kind) for kind, q, a, c in asked]
