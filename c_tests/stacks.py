"""The MPIs that load ferrule through libfabric."""

from dataclasses import dataclass

import support
from support import CACHE, LIBRARIES, TESTS, build, counters, run

PROVIDERS = LIBRARIES / "ferrule/libfabric"
CHOSEN = {"FI_PROVIDER_PATH": PROVIDERS, "FI_PROVIDER": "ferrule"}
# Both MPIs forbid freeing a communicator that has a message waiting, and serve a lock only inside a call of MPI.
CONTRACT_CASES = [case for case in support.CONTRACT_CASES if case != "reused_contexts"]
WINDOW_CASES = [case for case in support.WINDOW_CASES if case != "sleeping_targets"] + ["threads"]


@dataclass(frozen=True)
class Stack:
    name: str
    # What makes it send everything through libfabric, also within a host.
    everything: tuple[str, ...]

    def __str__(self):
        return self.name

    @property
    def prefix(self):
        return CACHE / self.name

    @property
    def launcher(self):
        return self.prefix / "bin/mpiexec"

    @property
    def variables(self):
        """What it needs for running at all."""
        return [f"I_MPI_ROOT={self.prefix}", f"LD_LIBRARY_PATH={self.prefix}/lib"] * (self.name == "intel")

    def program(self, name, *flags):
        compiler = ("env", *self.variables, self.prefix / "bin/mpicc")
        return build(f"{name}-{self.name}", TESTS / f"mpi/{name}.c", *flags, compiler=compiler)

    def command(self, ranks, *arguments, **settings):
        chosen = CHOSEN | {f"FI_FERRULE_{name.upper()}": value for name, value in settings.items()}
        variables = [*self.variables, *self.everything, *(f"{name}={value}" for name, value in chosen.items())]
        return ["env", *variables, self.launcher, "-n", ranks, *arguments]

    def run(self, ranks, *arguments, limit=120, check=True, cwd=None, **settings):
        return run(*self.command(ranks, *arguments, **settings), limit=limit, check=check, cwd=cwd)

    def counted(self, ranks, *arguments, **settings):
        """Runs a job, and returns its processes' counters."""
        found = counters(self.run(ranks, *arguments, verbose=2, **settings).stderr)
        assert len(found) >= ranks
        return found


MPICH = Stack("mpich5", ("MPIR_CVAR_CH4_NETMOD=ofi", "MPIR_CVAR_NOLOCAL=1"))
INTEL = Stack("intel", ("I_MPI_FABRICS=ofi", "MPIR_CVAR_CH4_OFI_ENABLE_DATA=1"))
STACKS = [MPICH, INTEL]
