"""Runs the PTX that Mosaic GPU emits for a Pallas kernel, in NumPy.

It follows the PTX manual, and raises `Fault` where the manual leaves the outcome undefined, even
if a GPU would usually get away with it. It knows nothing of what ptxas makes of the PTX.
"""

from emulator._fault import Fault
from emulator._function import Emulation, emulate, prepare

__all__ = ["Emulation", "Fault", "emulate", "prepare"]
