"""xpshm for Spack 1.0 and later. It builds the checkout that holds this file."""

from pathlib import Path

from spack.package import Executable, Prefix, Spec, depends_on, license, requires, variant, version
from spack_repo.builtin.build_systems.cargo import CargoPackage

CHECKOUT = Path(__file__).resolve().parents[6]


class Xpshm(CargoPackage):  # type: ignore[misc]  # Spack is not there when mypy runs.
    """A UCX shared-memory transport plugin: zero-copy over any XPMEM, and fast without one."""

    git = CHECKOUT.as_uri()

    license("BSD-3-Clause")

    version("main", branch="main")

    variant("libxpmem", default=False, description="Add a libxpmem that works over any XPMEM")

    requires("platform=linux")

    # The plugin loads into whichever UCX the job has, so it needs none of its own.
    depends_on("rust@1.88:", type="build")

    build_args = ("--locked",)

    def install(self, spec: Spec, prefix: Prefix) -> None:
        """Cargo installs only the command, which writes the rest."""
        xpshm = Executable(str(Path(self.stage.source_path, "out/bin/xpshm")))
        options = ["--with-libxpmem"] if spec.satisfies("+libxpmem") else []
        xpshm("install", "--prefix", prefix, *options)
