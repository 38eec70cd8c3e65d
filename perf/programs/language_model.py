"""transformers' Mamba and Mamba2, of four layers, on a prompt of 256 tokens or generating 32."""

from collections.abc import Iterator

import torch
import transformers

from perf.contenders import Entry
from perf.programs import lines

VERSION = f"transformers {transformers.__version__}"
WORDS = 1024  # so that four layers, not the output, take most of the time, as all 24 would


def entries(case: tuple[str, str], threads: int) -> Iterator[Entry]:
    work, variant = case
    name, task, width, _ = work.replace(",", "").split()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "hidden_size": int(width), "num_hidden_layers": 4}
    sizes["initializer_range"] = 0.02  # the default makes a random model amplify any rounding
    if name == "Mamba":
        config = transformers.MambaConfig(**sizes)
    else:
        config = transformers.Mamba2Config(**sizes, num_heads=int(width) // 32, n_groups=1)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    tokens = torch.randint(3, WORDS, (1, 256))
    lines.apply(variant, model)

    @torch.inference_mode()
    def prompt() -> torch.Tensor:
        return model(tokens).logits

    def generate() -> torch.Tensor:
        return model.generate(tokens[:, :8], min_new_tokens=32, max_new_tokens=32)

    def read(_: torch.Tensor) -> dict[str, object]:
        """The prompt's logits, as with random weights rounding would decide between the tokens."""
        return {"y": prompt().numpy()}

    call = prompt if task == "prompt" else generate
    yield Entry(variant, call, read, tolerance=lines.tolerance(variant))
