"""Runs each case of `tests/decoders.py` in `transformers`, and stores the logits."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests import decoders


def logits_of(settings):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        decoders.write_folder(Path(folder), settings, decoders.tensors_for(settings))
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), report
        return model(torch.tensor(decoders.TOKENS[None])).logits[0].numpy()


if __name__ == "__main__":
    torch.compiler.set_stance("force_eager")
    results = {name: logits_of(settings) for name, settings in decoders.CASES.items()}
    np.savez_compressed(Path(__file__).with_name("transformers.npz"), **results)
