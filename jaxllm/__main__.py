"""The start of the `jaxllm` command's process."""

from jaxllm.cli import main
from jaxllm.model.devices import set_default_memory_fraction
from jaxllm.tokenizer import hidden_packages


def run() -> None:
    hidden_packages.add("torch")  # Importing it, only to read a tokenizer, can take ten seconds.
    set_default_memory_fraction(0.9)  # The largest models that fit a GPU take more than JAX's 75% of it.
    main()


if __name__ == "__main__":
    run()
