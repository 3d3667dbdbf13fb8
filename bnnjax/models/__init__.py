"""Published binary networks, as NNX modules. Their attribute paths name their saved weights."""

from bnnjax.models._binarynet import BinaryNet
from bnnjax.models._birealnet import BiRealNet
from bnnjax.models._quicknet import QuickNet, QuickNetLarge, QuickNetSmall

__all__ = ["BiRealNet", "BinaryNet", "QuickNet", "QuickNetLarge", "QuickNetSmall"]
