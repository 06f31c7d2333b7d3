"""Which implementation of the operations a device gets."""

import warnings
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

Backend = Literal["hopper", "mma", "tpu", "xla"]  # Fastest first.

GPU_BACKENDS = ("hopper", "mma")
JAX_FOR_KERNELS = (0, 11, 2)  # They have run on no other, and Pallas changes with each release.
_THAT_JAX = f"jax {'.'.join(map(str, JAX_FOR_KERNELS))}"
TOKEN_MULTIPLE = {"hopper": 8, "mma": 8, "tpu": 8, "xla": 1}  # A back end pads other numbers of tokens.
SUBLANES, LANES = 8, 128  # A TPU's vector register.
_EARLY_TPUS = ("TPU v2", "TPU v3", "TPU v4")  # Too little vector memory for the kernels' blocks.


def choose_backend(device: jax.Device, dtype: DTypeLike, requested: str = "auto") -> Backend:
    """The fastest back end for arithmetic in `dtype`, or the requested one if it can run."""
    backends = get_args(Backend)
    if requested not in ("auto", *backends):
        raise ValueError(f"kernels must be one of auto, {', '.join(backends)}, not {requested!r}")
    for backend in backends:
        if requested == backend and (need := unmet_need(backend, device, dtype)):
            raise ValueError(f"the {backend} kernels need {need}")
    for backend in backends if requested == "auto" else ():
        if (unmet_need(backend, device, dtype) or "").startswith(_THAT_JAX):
            warnings.warn(
                f"using plain XLA, which is slower: the {backend} kernels need {_THAT_JAX}, not "
                f"{jax.__version__}. Install it, under Python 3.12 or newer, or pass kernels='xla'",
                stacklevel=2,
            )
            break
    return next(b for b in backends if requested in ("auto", b) and not unmet_need(b, device, dtype))


def unmet_need(backend: Backend, device: jax.Device, dtype: DTypeLike) -> str | None:
    """Why a back end cannot run, if it cannot."""
    if backend == "xla":
        return None
    version = getattr(device, "compute_capability", "")  # AMD's is a name.
    capability = float(version) if version[:1].isdigit() else 0
    if backend == "hopper" and capability != 9:
        return f"a GPU of compute capability 9.0, not {device.device_kind}"
    if backend == "mma" and capability < 8:
        return f"a GPU of compute capability 8.0 or higher, not {device.device_kind}"
    if backend == "tpu" and (device.platform != "tpu" or device.device_kind.startswith(_EARLY_TPUS)):
        return f"a TPU v5 or newer, not {device.device_kind}"
    if dtype != jnp.bfloat16:
        return f"bfloat16 arithmetic, not {jnp.dtype(dtype).name}"
    if jax.__version_info__ != JAX_FOR_KERNELS:
        return f"{_THAT_JAX}, not {jax.__version__}"
    return None


def precision_for(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Accelerators round float32 operands to fewer bits unless told not to."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None
