//! Whether MPICH or Intel MPI can load the provider.

use super::Findings;
use crate::command::arguments::OnHost;
use crate::command::hydra::Hydra;

pub fn examine(found: &mut Findings, hydra: &Hydra) {
    let topic = hydra.name();
    if let Err(error) = hydra.check_has_libfabric() {
        return found.problem(topic, error, "pip install mpich");
    } else if let Err(error) = hydra.variables(OnHost::Auto) {
        return found.problem("provider", error, "sudo make install");
    }
    found.ok(topic, format!("{} is supported, through libfabric", hydra.describe()));
    found.note(topic, "within a host it keeps its own shared memory, unless `ferrule run` has `--on-host ferrule`");
}
