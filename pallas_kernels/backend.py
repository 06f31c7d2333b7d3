"""Which implementation of the operations a device gets."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

Backend = Literal["hopper", "xla"]

OLDEST_JAX_FOR_HOPPER = (0, 11, 2)
TOKEN_MULTIPLE = {"hopper": 8, "xla": 1}  # A back end pads other numbers of tokens.


def choose_backend(device: jax.Device, dtype: DTypeLike, requested: str = "auto") -> Backend:
    """The fastest back end for arithmetic in `dtype`, or the requested one if it can run."""
    if requested not in ("auto", "hopper", "xla"):
        raise ValueError(f"kernels must be 'auto', 'hopper' or 'xla', not {requested!r}")
    obstacle = _obstacle_to_hopper(device, dtype)
    if obstacle and requested == "hopper":
        raise ValueError(f"the Hopper kernels need {obstacle}")
    return "xla" if obstacle or requested == "xla" else "hopper"


def _obstacle_to_hopper(device: jax.Device, dtype: DTypeLike) -> str | None:
    if getattr(device, "compute_capability", None) != "9.0":
        return f"a GPU of compute capability 9.0, not {device.device_kind}"
    if dtype != jnp.bfloat16:
        return f"bfloat16 arithmetic, not {jnp.dtype(dtype).name}"
    if jax.__version_info__ < OLDEST_JAX_FOR_HOPPER:
        return f"jax {'.'.join(map(str, OLDEST_JAX_FOR_HOPPER))} or newer, not {jax.__version__}"
    return None


def precision_for(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Accelerators round float32 operands to fewer bits unless told not to."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None
