"""Published binary networks and a language model. Attribute paths name their saved weights."""

from bnnjax.models._binarynet import BinaryNet
from bnnjax.models._birealnet import BiRealNet
from bnnjax.models._decoder import Decoder, DecoderConfig
from bnnjax.models._quicknet import QuickNet, QuickNetLarge, QuickNetSmall
from bnnjax.models._reactnet import ReActNet

__all__ = [
    "BiRealNet",
    "BinaryNet",
    "Decoder",
    "DecoderConfig",
    "QuickNet",
    "QuickNetLarge",
    "QuickNetSmall",
    "ReActNet",
]
