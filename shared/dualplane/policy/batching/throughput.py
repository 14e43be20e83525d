"""How many frames a second one device can do."""


def frames_per_s(slots: int, slot_s: float, gpu_s: float) -> float:
    """A frame keeps a slot for `slot_s`, and of that has the GPU for `gpu_s`. All the slots share that one GPU."""
    return min(slots / slot_s, 1 / gpu_s) if gpu_s else slots / slot_s
