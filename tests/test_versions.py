"""What pyproject.toml allows works. `.ci/check-install` runs these at both ends of its ranges."""

import importlib
import importlib.util
import tomllib
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from packaging.requirements import Requirement

from pallas_kernels.backend import choose_backend

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
JAX_RELEASES = ["0.10.1", "0.10.2", "0.11.0", "0.11.1", "0.11.2", "0.11.3", "0.12.0", "0.12.2"]
H100 = SimpleNamespace(compute_capability="9.0", device_kind="H100", platform="gpu")


def allowed(name, versions, python, extra=None):
    for line in PROJECT["dependencies"] + PROJECT["optional-dependencies"].get(extra, []):
        need = Requirement(line)
        if need.name == name and (not need.marker or need.marker.evaluate({"python_version": python})):
            versions = list(need.specifier.filter(versions))
    return versions


@pytest.mark.parametrize("package", ["jaxllm", "pallas_kernels"])
def test_every_module_imports(package):
    folder = Path(importlib.import_module(package).__file__).parent
    names = {".".join(path.relative_to(folder.parent).with_suffix("").parts) for path in folder.rglob("*.py")}
    if not importlib.util.find_spec("lm_eval"):
        names.discard("jaxllm.evaluation")
    assert len(names) > 20
    for name in sorted(names):
        importlib.import_module(name.removesuffix(".__init__"))


@pytest.mark.parametrize(
    ("python", "jax_version", "flax_version"),
    [
        ("3.11", "0.10.2", "0.12.0"),
        ("3.11", "0.10.2", "0.12.1"),
        ("3.12", "0.11.1", "0.12.8"),
        ("3.13", "0.11.2", "0.12.9"),
        ("3.13", "0.12.2", "0.12.12"),
    ],
)
def test_pairs_under_which_nnx_fails_are_not_allowed(python, jax_version, flax_version):
    assert not (allowed("jax", [jax_version], python) and allowed("flax", [flax_version], python))


@pytest.mark.parametrize(("extra", "python"), [("cuda", "3.11"), ("cuda", "3.12"), ("tpu", "3.12")])
def test_an_accelerators_extra_gives_the_jax_that_gets_the_kernels(extra, python, monkeypatch):
    (version,) = allowed("jax", JAX_RELEASES, python, extra)
    monkeypatch.setattr(jax, "__version_info__", tuple(map(int, version.split("."))))
    assert choose_backend(H100, jnp.bfloat16) == "hopper"


def test_a_newer_jax_installed_by_force_gets_xla_and_a_warning(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 2))
    with pytest.warns(UserWarning, match=r"the hopper kernels need jax 0\.11\.2, not"):
        assert choose_backend(H100, jnp.bfloat16) == "xla"
    with pytest.raises(ValueError, match=r"need jax 0\.11\.2, not"):
        choose_backend(H100, jnp.bfloat16, "hopper")
