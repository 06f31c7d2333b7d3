"""TPUs for a machine that has none: an interpreter for values, and descriptions to export for."""

import contextlib
from unittest import mock

import jax
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, Mesh

CHIPS = {"v5e": "TPU v5 lite", "v6e": "TPU v6 lite"}


@contextlib.contextmanager
def tpu_or_interpreter():
    """Interpreted memory starts as NaN, a DMA happens only when it is waited for, and a race fails."""
    if jax.default_backend() == "tpu":
        yield
        return
    detector, found = interpret_pallas_call.RaceDetectionState, []

    # Every launch has a new detector, and the interpreter remembers only the last.
    def remembered(*args, **kwargs):
        found.append(detector(*args, **kwargs))
        return found[-1]

    try:
        with (
            mock.patch.object(interpret_pallas_call, "RaceDetectionState", remembered),
            pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True)),
        ):
            yield
            jax.effects_barrier()
        assert not any(state.races_found for state in found), "the interpreter found a race"
    finally:
        pltpu.reset_tpu_interpret_mode_state()


def export_for(chip, function, *arguments, mesh=None):
    """The StableHLO of `function`, with each kernel lowered to Mosaic. `mesh` stands for as many chips."""
    device = AbstractDevice(device_kind=CHIPS[chip], num_cores=1, platform="tpu")

    def described(mesh):
        return AbstractMesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=device)

    with (
        mock.patch.object(Mesh, "abstract_mesh", property(described)),
        jax.sharding.use_abstract_mesh(described(mesh or AbstractMesh((), ()))),
    ):
        exported = jax.export.export(jax.jit(function), platforms=["tpu"])(*arguments)
    return exported.mlir_module()
