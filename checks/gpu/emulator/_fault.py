"""The two ways in which an instruction does not complete."""


class Fault(Exception):
    """The kernel does what is undefined on a GPU, or what the emulator does not model."""


class Wait(Exception):
    """The instruction cannot run until other threads have. It has changed nothing."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Fault(complaint)
