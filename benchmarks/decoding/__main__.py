"""Prints the tables of decoding: each kind of cache and of attention, each format of weights, and hybrids."""

import warnings

import typer

from benchmarks.decoding import caches, hybrids, weights


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    recipe: str = "int8",
    length: int = 512,
    tables: str = "caches,attention,weights,hybrids",
    blocks: str = ",".join(weights.BLOCKS),
) -> None:
    with warnings.catch_warnings(action="ignore"):
        if "caches" in tables.split(","):
            caches.one_token(model, recipe, length)
        if "attention" in tables.split(","):
            caches.attention([8192, 32768, 131072])
        if "weights" in tables.split(","):
            weights.matrix(blocks.split(","), length)
        if "hybrids" in tables.split(","):
            hybrids.table(recipe, length)


if __name__ == "__main__":
    typer.run(main)
