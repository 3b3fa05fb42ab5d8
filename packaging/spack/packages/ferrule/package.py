# Spack gives a recipe its names through this import.
# ruff: noqa: F403, F405
from pathlib import Path

from spack.package import *


class Ferrule(MakefilePackage):
    """An RDMA and shared-memory transport that unmodified Open MPI 4.1 and 5.0 load as a plugin."""

    # The source is the clone that holds this recipe.
    git = Path(__file__).resolve().parent.parent.parent.parent.parent.as_uri()

    license("BSD-3-Clause")

    version("main", branch="main")

    variant("openmpi", default=True, description="Install an Open MPI that can load ferrule")
    variant("rdma", default=True, description="Install the libraries that RDMA needs")

    requires("platform=linux")

    depends_on("c", type="build")
    depends_on("rust@1.88:", type="build")
    # ferrule links neither of these, and finds them at run time.
    depends_on("openmpi@4.1,5.0", type="run", when="+openmpi")
    depends_on("rdma-core", type="run", when="+rdma")

    sanity_check_is_file = "bin/ferrule"

    @property
    def install_targets(self):
        return ["install", f"PREFIX={self.prefix}"]

    def setup_build_environment(self, env):
        env.set("CARGO_HOME", join_path(self.stage.path, "cargo"))

    def setup_run_environment(self, env):
        if self.spec.satisfies("+rdma") and not self.spec["rdma-core"].external:
            env.prepend_path("LD_LIBRARY_PATH", self.spec["rdma-core"].libs.directories[0])
