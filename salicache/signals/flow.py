"""Optical flow between neighbouring frames, split into the camera's motion and the scene's own."""

from dataclasses import dataclass

from salicache.signals.arrays import Array, blur, median, namespace, shrink, table, warp

SIZE = 96  # of a thumbnail
CELLS = 32  # of a signal's map
_LEVELS = (24, 48)
_DAMPING = 1e-4  # keeps flow near the camera's where there is no texture
_CUT = 0.5  # the share of the picture's variance that flow must explain


@dataclass(frozen=True)
class FrameAnalysis:
    """Thumbnails and how each follows from the one before. The first is compared with itself."""

    colour: Array  # (frames, 3, SIZE, SIZE), 0 to 1
    grey: Array  # (frames, SIZE, SIZE)
    camera: Array  # (frames, 2): the shift of the whole picture, as a share of its width and height
    flow: Array  # (frames, 2, CELLS, CELLS): motion with the camera's taken out, in the same unit
    drift: Array  # (frames, 3, CELLS, CELLS): the signed difference that the camera's shift leaves
    residual: Array  # (frames, CELLS, CELLS): the absolute difference that dense flow leaves
    cut: Array  # (frames,): True where the frame does not follow from the one before


def analyse(colour: Array) -> FrameAnalysis:
    grey = colour.mean(1)
    flow = _dense_flow(grey - grey.mean((1, 2))[:, None, None])  # a fade is not motion
    size = flow.shape[-1]
    small = shrink(colour, size)
    error = abs(small - warp(previous(small), flow)).mean(1)
    variance = ((small - small.mean((2, 3))[..., None, None]) ** 2).mean((1, 2, 3))
    follows = (error**2).mean((1, 2)) < _CUT * variance + 1e-3
    flow = flow * follows[:, None, None, None] / size
    camera = median(flow.reshape(len(flow), 2, -1))
    shift = camera[..., None, None]
    drift = shrink(colour - warp(previous(colour), shift * SIZE), CELLS)
    return FrameAnalysis(colour, grey, camera, shrink(flow - shift, CELLS), drift, shrink(error, CELLS), ~follows)


def motion(scene: FrameAnalysis) -> Array:
    """How far things move by themselves."""
    return (scene.flow**2).sum(1) ** 0.5


def change(scene: FrameAnalysis) -> Array:
    """What appears without moving, such as a light or a caption. A cut changes all, which favours no patch."""
    return scene.residual * ~scene.cut[:, None, None]


def previous(frames: Array) -> Array:
    return namespace(frames).concatenate([frames[:1], frames[:-1]])


def _dense_flow(grey: Array) -> Array:
    """Coarse-to-fine Lucas-Kanade from a global shift: where each pixel was in the frame before, in pixels."""
    xp = namespace(grey)
    levels = [blur(grey, 0.6 * SIZE / size, size)[:, None] for size in _LEVELS]
    flow = _phase_correlation(levels[-1][:, 0])[..., None, None] * (_LEVELS[0] / _LEVELS[-1])
    for now in levels:
        size = now.shape[-1]
        if flow.shape[-1] > 1:
            flow = blur(flow, 0.7, size) * (size / flow.shape[-1])
        slope = table(now, "slope", size)
        dx, dy, dt = now @ slope.T, slope @ now, now - warp(previous(now), flow)
        sums = blur(xp.concatenate([dx, dy, dx, dx, dy], 1) * xp.concatenate([dx, dy, dy, dt, dt], 1), 2.0)
        xx, yy, xy, xt, yt = sums[:, 0] + _DAMPING, sums[:, 1] + _DAMPING, sums[:, 2], sums[:, 3], sums[:, 4]
        step = xp.stack([yy * xt - xy * yt, xx * yt - xy * xt], 1) / (xx * yy - xy * xy)[:, None]
        flow = flow + step.clip(-2, 2)
    return flow


def _phase_correlation(grey: Array) -> Array:
    """(frames, 2): the whole-pixel shift to the frame before, or none where standing still fits better.

    The peak may belong to one sharp object, which is why it is checked on the whole picture.
    """
    xp, size = namespace(grey), grey.shape[-1]
    spectrum = xp.fft.rfft2(grey * table(grey, "window", size))
    cross = previous(spectrum) * spectrum.conj()
    peaks = xp.fft.irfft2(cross / (abs(cross) + 1e-3)).reshape(len(grey), -1)
    shift, before = table(grey, "shifts", size)[peaks.argmax(1)], previous(grey)
    moved = warp(before[:, None], shift[..., None, None])[:, 0]
    return shift * (abs(grey - moved).mean((1, 2)) < 0.9 * abs(grey - before).mean((1, 2)))[:, None]
