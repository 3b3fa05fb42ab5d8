//! The directories in which ranks of one job and host find each other when their network namespaces differ.

use crate::base::wire::digest;
use rustix::fs::Access;
use std::env::var_os;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// The variables in which PMIx, Hydra and Slurm name the host on which they have started a rank.
const HOST_VARIABLES: [&str; 3] = ["PMIX_HOSTNAME", "PMI_HOSTNAME", "SLURMD_NODENAME"];
/// A socket's path has 107 bytes, of which its own name takes 25.
const LONGEST_PATH: usize = 82;

#[derive(Clone)]
pub struct Directory {
    pub path: PathBuf,
    /// It is equal in processes of one job, host and user that see the same directory, under whatever path. It is not 0.
    pub digest: u32,
}

/// The launcher's session directory comes first, because the launcher cleans it.
pub type Directories = [Option<Directory>; 2];

/// Gives none without a launcher. Two engines meet only once each has added the other, as only a job's ranks are sure to.
pub fn of_this_process() -> Directories {
    let Some(host) = HOST_VARIABLES.iter().find_map(var_os) else { return Directories::default() };
    let job = var_os("PMIX_NAMESPACE").unwrap_or_default();
    let names = digest([host, job].join(" ".as_ref()).into_encoded_bytes().into_iter().map(u64::from));
    let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let user = outer_user(rustix::process::geteuid().as_raw().into(), &map);
    [var_os("PMIX_SERVER_TMPDIR"), Some("/dev/shm".into())].map(|path| {
        let path = PathBuf::from(path.filter(|path| path.len() <= LONGEST_PATH)?);
        rustix::fs::access(&path, Access::WRITE_OK | Access::EXEC_OK).ok()?;
        let status = path.metadata().ok().filter(|status| status.is_dir() && path.is_absolute())?;
        let whole = digest([names, user, status.dev(), status.ino()]);
        Some(Directory { path, digest: ((whole ^ whole >> 32) as u32).max(1) })
    })
}

/// The user's number outside its user namespace, as every rootless container calls its own user root.
fn outer_user(user: u64, map: &str) -> u64 {
    let outside = |line: &str| match line.split_whitespace().flat_map(str::parse).collect::<Vec<u64>>()[..] {
        [inner, outer, count] if (inner..inner + count).contains(&user) => Some(user - inner + outer),
        _ => None,
    };
    map.lines().find_map(outside).unwrap_or(user)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_has_one_number_inside_and_outside_a_container() {
        let container = "         0       1000          1\n         1     100000      65536\n";
        assert_eq!([0, 1, 7].map(|user| outer_user(user, container)), [1000, 100_000, 100_006]);
        assert_eq!(["0 0 4294967295\n", ""].map(|map| outer_user(1000, map)), [1000; 2]);
    }
}
