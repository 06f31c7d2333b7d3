"""The start of the `jaxllm` command's process."""

from jaxllm.cli import main
from jaxllm.tokenizer import hidden_packages


def run() -> None:
    hidden_packages.add("torch")  # Importing it, only to read a tokenizer, can take ten seconds.
    main()


if __name__ == "__main__":
    run()
