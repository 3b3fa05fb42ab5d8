//! Being one of many processes that srun or mpirun has started.

use crate::base::settings::variable;
use std::process::Command;

const RANK_VARIABLES: [&str; 4] = ["SLURM_STEP_ID", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"];
/// The variables by which mpirun finds an allocation, and would start its ranks on other hosts.
const OF_SCHEDULERS: [&str; 5] = ["SLURM_", "PBS_", "LSB_", "PE_HOSTFILE", "FLUX_"];
/// The variables that tie a process to the job that it is in.
const OF_LAUNCHERS: [&str; 4] = ["OMPI_", "PMIX_", "PMI_", "PRTE_"];
/// Among those, the ones that are the user's own.
const OF_THE_USER: [&str; 10] = [
    "OMPI_MCA_btl",
    "OMPI_MCA_coll",
    "OMPI_MCA_mca_",
    "OMPI_MCA_mtl",
    "OMPI_MCA_opal_",
    "OMPI_MCA_osc",
    "OMPI_MCA_pml",
    "PMIX_INSTALL_PREFIX",
    "PMIX_MCA_mca_",
    "PRTE_PREFIX",
];

pub fn has_started_us() -> bool {
    RANK_VARIABLES.into_iter().any(|name| variable(name).is_some())
}

/// Makes this mpirun start a job of its own on this host, whatever job or allocation we are in.
pub fn detach(command: &mut Command) {
    let is_launched = has_started_us();
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        let is_among = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        if is_among(&OF_SCHEDULERS) || (is_launched && is_among(&OF_LAUNCHERS) && !is_among(&OF_THE_USER)) {
            command.env_remove(name);
        }
    }
}
