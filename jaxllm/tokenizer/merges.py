"""BPE's merges, for vocabularies that list none."""

from collections.abc import Mapping


def merges_of(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """tiktoken and SentencePiece join the neighbours whose union ranks first, so each cut is a merge."""
    ranked = sorted(ranks, key=ranks.__getitem__)
    cuts = ((token[:at], token[at:]) for token in ranked for at in range(1, len(token)))
    return [cut for cut in cuts if cut[0] in ranks and cut[1] in ranks]
