"""Intel's AutoRound, whose integers are packed as GPTQ's or as AWQ's."""

from jaxllm.checkpoint.formats.awq import Awq
from jaxllm.checkpoint.formats.common import require
from jaxllm.checkpoint.formats.gptq import Gptq
from jaxllm.model.config import Settings

PACKINGS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), "gptq"),
    **dict.fromkeys(("auto_round:gptqmodel", "auto_round"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}


def auto_round(q: Settings) -> Awq | Gptq:
    name, packing = "AutoRound", q.get("packing_format", "auto")
    require(name, "packing_format", packing, *PACKINGS)
    for key in ("rotation_config", "spinquant_config"):
        require(name, key, q.get(key) or None, None)
    exceptions = {key: own for key, own in (q.get("extra_config") or {}).items() if own.get("bits", 4) < 16}
    for options in (q, *exceptions.values()):
        require(name, "bits", options.get("bits", 4), 4, 8)
        require(name, "data_type", options.get("data_type", "int"), "int")
        require(name, "act_bits", options.get("act_bits") or 16, 16, 32)
    shared: Settings = {key: q[key] for key in ("bits", "group_size", "sym") if key in q}
    if PACKINGS[str(packing)] == "awq":
        return Awq(shared)
    return Gptq(shared | {"format": PACKINGS[str(packing)], "dynamic": exceptions})
