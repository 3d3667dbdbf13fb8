"""What each instruction does. Importing a module registers its decoders."""

from emulator.instructions import barriers, copies, floats, integers, loads, matrices, warps

__all__ = ["barriers", "copies", "floats", "integers", "loads", "matrices", "warps"]
